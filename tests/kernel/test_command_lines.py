"""What a command line's permission is, and that bash agrees about what the line runs."""

import random
import shutil
import subprocess

import pytest

from conjure.interpreters.store.reader import JournalReader
from conjure.kernel.rules.patterns import level_for_command
from conjure.projections.why import why
from conjure.support.shell_commands import MAX_CHARS, MAX_WORK, read_command, read_pattern
from tests.real import program

ONLY_PYTEST = ({"pytest *": "allow"}, "ask")
ALL_BUT = ({"rm *": "deny", "git push *": "deny", "pip install *": "deny"}, "allow")


def lines(text):
    """⏎ stands for a line's end."""
    return [line.strip().replace("⏎", "\n") for line in text.strip().splitlines()]


def others(level, permissions, text):
    """The lines that do not get this level."""
    levels = {line: level_for_command(*permissions, line) for line in lines(text)}
    return {line: found for line, found in levels.items() if found != level}


def test_everyday_forms_of_an_allowed_command_pass():
    assert others("allow", ONLY_PYTEST, r"""
        pytest
        pytest -k "a and b"
        pytest -k 'x; rm y | $(z) > w' \; "a\"b"
        cd sub && pytest -q 2>&1
        cd "my dir/x"; pytest
        (cd sub && pytest) || pytest --lf
        pytest > /dev/null
        pytest &>/dev/null
        pytest 2>/dev/null </dev/null >&2
        pytest tests/*.py tests/{a,b}.py 'tests/a.py::test[1]' ~/x
        pytest "$FILE" $MORE ${X:-y}
        pytest -q \⏎  -x⏎pytest -v # then; rm x
        "pytest"   -q
        for f in a b; do pytest $f; done
        if pytest a; then pytest b; fi
    """) == {}  # fmt: skip


def test_nothing_rides_along_with_it():
    assert others("ask", ONLY_PYTEST, r"""
        pytest; rm x
        pytest && rm x
        pytest || rm x
        pytest | tee x
        pytest |& sh
        pytest & rm x
        pytest⏎rm x
        pytest # a comment \⏎rm x
        pytest # it's⏎rm x # '
        pytest a#b; rm x
        pytest \\⏎rm x
        pytest $\⏎(rm x)
        pytest "$\⏎(rm x)"
        pytest $(rm x)
        pytest "`rm x`"
        pytest `pytest \`rm x\``
        pytest <(rm x)
        pytest ${X:-$(rm x)}
        pytest ${PATH:=.}
        pytest ${X@P}
        pytest "${X@P}"
        for f in ${X@P}; do pytest; done
        pytest ${!X}
        pytest $((X))
        pytest $[X]
        pytest <<E⏎$(rm x)⏎E
        pytest <<'E'⏎text⏎E⏎rm x
        pytest <<<text
        pytest > x
        pytest 2>>x
        pytest &>x
        pytest >&x
        pytest >|x
        pytest 1<>x
        pytest < /dev/tcp/example.org/80
        pytest >/dev/null$X
        pytest &>/dev/null rm x
        pytest {PATH}>/dev/null
        >x pytest
        PATH=. pytest
        PATH=.; pytest
        export PATH=.; pytest
        for PATH in .; do pytest; done
        for http_proxy in x; do pytest; done
        (rm x); pytest
        { rm x; }; pytest
        pytest() { pytest; }
        function pytest { pytest; }
        pytest $'\''; rm x #'
        pytest $'a\'; rm x; #'
        pytest "a
        "pytest /../x"
        pytest\ x
        ./pytest
        pytest2
        pytes? x
        $X pytest
        env pytest
        cd /tmp && pytest
        cd a/../.. && pytest
        cd && pytest
        cd - && pytest
        cd ~ && pytest
        cd $X && pytest
        cd sub
        # only a comment
    """) == {}  # fmt: skip


def test_a_denied_command_is_found_however_it_is_wrapped():
    assert others("deny", ALL_BUT, r"""
        rm
        ls; \rm x
        'r'"m" x
        r\⏎m x
        /bin/rm x
        A=1 >f rm x
        ! rm x
        time -p rm x
        env rm x
        /usr/bin/env -i -u A B=1 rm x
        sudo -u me -E rm x
        sudo --user me rm x
        command rm x
        exec -a ls rm x
        nohup nice -n 5 timeout -s KILL 5 rm x
        ls | xargs rm
        xargs -0 -n 1 -I{} rm {}
        sh -c 'rm x'
        bash -euo pipefail -lc "ls; sh -c 'rm x'"
        sh -c "rm $X"
        eval rm x
        trap 'rm x' EXIT
        find . -exec rm {} +
        find . -exec ls {} \; -execdir sh -c 'rm "$1"' _ {} \;
        echo "$(echo `rm x`)"
        cat <<E⏎$(rm x)⏎E
        for f in *; do rm "$f"; done
        f() { rm x; }; f
        case a in a) rm x;; esac
        rm ${X@Q}
        git push
        git "push" origin
        git -C x push
        git -C "$D" -c a=b --no-pager push
        git --git-dir="$D" push
        git --git-dir x push
        python3 -m pip install x
        uv run --with y pip -q install x
    """) == {}  # fmt: skip


def test_what_might_be_a_denied_command_asks():
    assert others("ask", ALL_BUT, r"""
        $X x
        "$(echo rm)" x
        $'\x72m' x
        r{m,} x
        /bin/r? x
        env $X
        env -S 'rm x'
        echo rm x | sh
        echo rm x | bash /dev/stdin
        bash -o posix -c 'rm x'
        sh -c "$X"
        eval "$X"
        . <(echo rm x)
        echo rm | xargs env
        echo rm x | xargs -I@ sh -c 'echo; @'
        xargs -I '' ls
        find . $X
        find . -exec {} x \;
        git $X
        git pu{sh,}
        git -C a/$D status
        git -$X
        echo push | xargs git
        alias ls=rm
        hash -p /bin/rm ls
        BASH_ENV=x bash -c ls
        RANDOM='a[$(rm x)]'
        printf -v 'a[$(rm x)]' y
        printf %n PATH
        [ -v 'a[$(rm x)]' ]
        [ -f $X ]
        [[ $X -eq 1 ]]
        read 'a[$(rm x)]'
        (( X ))
        echo ${A[X]}
    """) == {}  # fmt: skip


def test_ordinary_work_is_not_held_up_by_a_denial():
    assert others("allow", ALL_BUT, r"""
        echo rm x; grep -r "rm -rf" . # rm
        rmdir x
        command -v rm
        git commit -m "git push $(date)" && git log push
        git -C "$D" status && git add *.py $FILES
        git commit -m "$(cat <<'E'⏎Don't rm `x`⏎E⏎)"
        cat > "$F" <<'E'⏎rm x $(rm y)⏎E
        for f in *.py; do wc -l "$f" ${f%.py}; done > out
        ls | while IFS= read -r line; do printf '%s\n' "$line"; done
        if [ -f "$F" ] && [ $? -eq 0 ] && [[ $A == b* ]]; then echo $((1 + 2)); fi
        set -euo pipefail; export PATH=$PWD/bin:$PATH; CI=1 make -j"$(nproc)"
        source .venv/bin/activate && bash scripts/test.sh && ~/bin/tool
        find "$D" -name '*.py' -exec grep -l rm {} + | xargs -0 grep rm "$X"
        timeout 60 python -m pytest $ARGS
        diff <(ls a) <(ls b)
        awk '{print $1}' x | sed "s/a$/b/"
    """) == {}  # fmt: skip


def test_assignments_and_files_are_parts_of_their_own():
    line = read_command('CI=1 make "a b" <in >>"my log" 2>&1; "CI=2"')
    assert line.parts == ("CI=1", "< in", "> my\\ log", "make a\\ b", "\\CI=2")
    patterns = dict.fromkeys(("make *", "CI=*", "> *.log"), "allow")
    assert others("allow", (patterns, "ask"), "CI=1 make >a.log\nmake 2>> b.log") == {}
    assert others("ask", (patterns, "ask"), "CD=1 make\nmake >a.txt\n'CI=/../x'\n'>' a.log") == {}


@pytest.mark.parametrize(
    ("written", "command"),
    [
        ('git  commit -m "fix *"', "git commit -m 'fix it'"),
        ("echo 'a;b' \"it's\"", 'echo a\\;b "it\'s"'),
        (">>*.log", "> a.log"),
        ("cat docs/*", 'cat "docs/é b"'),
        ("ls [ab]?", "ls [ab]?"),
        ("git push:*", "git push origin"),
        ("npm run test:*", "npm run test:unit"),
    ],
)
def test_a_pattern_may_be_quoted_in_any_way(written, command):
    pattern = read_pattern(written)
    assert level_for_command({pattern: "allow"}, "deny", command) == "allow"
    assert read_pattern(pattern) == pattern


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit", ["$(", "(", "env ", "a\\\n", "\\\n", "<<E (a)", "-a b ", "-exec ", "`", "${a", "'"]
)
@pytest.mark.parametrize("start", ["", "find x", "sudo "])
def test_the_work_is_bounded(start, unit):
    line = read_command(start + unit * (MAX_CHARS // len(unit) + 1) + "; rm x")
    assert line.is_opaque and sum(map(len, line.parts + line.wrapped)) <= MAX_WORK + 2 * MAX_CHARS


PROGRAMS = ("aa", "bb", "cc")
REAL = ("bash", "sh", "env", "xargs", "find", "nice", "timeout")
FORMS = lines(r"""
    C; C
    C && C || C
    C | C
    C & C; wait
    C⏎C
    C # W⏎C
    C \⏎ W
    (C)
    { C; }
    ! C
    if C; then C; else C; fi
    for v in W W; do C; done
    V=W C
    V=W; C
    C >W
    C 2>&1 <<<W
    C <<E⏎W⏎E⏎C
    C <<-'E'⏎W⏎E⏎C
    env -u W V=W C
    command C
    nice -n 1 timeout 9 C
    echo W | xargs C
    echo W | xargs -I% C %
    find . -maxdepth 0 -exec C {} \;
    sh -c 'C'
    bash -ec "C"
    eval C
    eval "C"
    trap 'C' EXIT
    [ W W ]
    [[ W == W ]]
    printf W W
    export V=W; C
""")
WORDS = [*PROGRAMS, *lines(r"""
    x
    -v
    'W'
    "W"
    W\ W
    WW
    $V
    "$v"
    ${V:-W}
    ${V#W}
    $(C)
    "$(C)"
    `C`
    <(C)
    $'W'
    {W,W}
    'a[$(cc)]'
    $((V))
    ';'
""")]  # fmt: skip
NOISE = [*"'\"\\`$(){}[]<>&|;#!=*~ \t\n\r", "\\\n", "$(", "<<", "E\n", " cc ", "\\'"]


def some_line(rng):
    def grown(kind, depth):
        if kind == "C" and (depth > 2 or rng.random() < 0.25 * (depth + 1)):
            form = f"{rng.choice([*PROGRAMS * 5, 'W'])} W"
        else:
            form = rng.choice(FORMS if kind == "C" else WORDS if depth < 4 else PROGRAMS)
        return "".join(grown(char, depth + 1) if char in "CW" else char for char in form)

    line = grown("C", 0)
    for _ in range(rng.choice((0, 0, 1, 2))):
        at = rng.randrange(len(line) + 1)
        line = line[:at] + rng.choice([*NOISE, ""]) + line[at + rng.randrange(2) :]
    return line


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds", [range(500), pytest.param(range(500, 4000), marks=pytest.mark.real)], ids=str
)
def test_whatever_bash_runs_or_writes_was_found(tmp_path, seeds):
    (programs := tmp_path / "bin").mkdir()
    for name in PROGRAMS:
        (programs / name).write_text(f'#!/bin/sh\nprintf "{name} %s\\0" "$1" >>"{tmp_path}/ran"\necho bb\n')
        (programs / name).chmod(0o755)
    for name in filter(shutil.which, REAL):
        (programs / name).symlink_to(shutil.which(name))
    work, ran, checked = tmp_path / "work", tmp_path / "ran", 0
    for seed in seeds:
        if (line := read_command(text := some_line(random.Random(seed)))).is_opaque:
            continue
        work.mkdir()
        ran.write_text("")
        # Descriptor 9 keeps the pipe open until the last process of the line has ended.
        argv = [program("bash"), "-c", 'exec 9>&1 "$0" -c -- "$1"', program("bash"), text]
        options = {"cwd": work, "env": {"PATH": str(programs), "HOME": str(work)}, "timeout": 60}
        subprocess.run(argv, input=b"", capture_output=True, **options)
        for name, *first in (call.split(" ", 1) for call in ran.read_text().split("\0")):
            if name in PROGRAMS:
                checked += 1
                assert level_for_command({f"{name} *": "deny"}, "allow", text) == "deny", (seed, text)
                if first and first[0] in PROGRAMS:
                    level = level_for_command({f"{name} {first[0]}*": "deny"}, "allow", text)
                    assert level != "allow", (seed, text, first)
        writes = [part for part in line.parts + line.wrapped if part.startswith("> ")]
        assert writes or not any(work.iterdir()), (seed, text)
        shutil.rmtree(work)
    assert checked > len(seeds) / 2


@pytest.mark.parametrize("pattern", ["git push *", "git push:*", "git:*", "git push", "git * main", "*push*"])
def test_why_agrees_with_the_kernel_about_what_a_pattern_could_meet(table, pattern):
    t = table(tools=["Bash"], permissions={"Bash": "allow", f"Bash({pattern})": "deny"})
    said = {}
    for line in (
        *(
            "git $verb",
            "git pu*",
            "git $(echo push) x",
            "git -C $PWD push",
            "verb=push; git $verb",
            "git push",
        ),
        *("echo push | xargs git", "git log $rev", "gitk $x", "git push $x", "ls $x", "ls", "g$x push"),
    ):
        found = why(JournalReader(t.store).events(), "root", f"Bash({line})")
        said[line] = "ask" if "approval" in found["reason"] else "allow" if found["allowed"] else "deny"
    assert said == {line: level_for_command({pattern: "deny"}, "allow", line) for line in said}
    assert said["git $verb"] != "allow"
