"""WebFetch against loopback servers. No name is looked up: those under .test lead to 127.0.0.1."""

import asyncio
import datetime
import gzip
import io
import socket
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image

from conjure.interpreters.tools import addresses, web_content, web_fetch
from conjure.interpreters.tools.base import CallContext, ToolError
from conjure.interpreters.tools.bubblewrap import probe
from conjure.interpreters.tools.page_text import main_text
from conjure.support.errors import ConjureError
from tests.tools.sessions import asked, do, last_results, logged

ALLOWED = {"ok": True, "by_name": True}
CONTENT = """<h2><a name="top"></a>Rates<a href="#top">¶</a></h2>
Loose&#1; text.&#xFFFF;<p>See <a href="../list (new).html">the <b>list</b></a>, which names
every rate in force.</p>
<table><tr><th>Good</th><th>VAT</th></tr><tr><td>Books</td><td>6</td></tr></table>
<pre><span>def</span> vat(a_b):<br>    return a_b * 2<button>Copy</button></pre>
<p hidden>UNSEEN</p><p style="color: red; DISPLAY : none">UNSEEN</p><i style="font-size:0px">UNSEEN</i>
<!-- UNSEEN --><script>"UNSEEN"</script><p style="opacity: 0.9">Faint.</p><h2>Last</h2>"""
AROUND = """<title>Tax</title><nav><a href="/">MENU</a></nav>{}
<div class="sidebar"><p>MENU of our offers.</p></div><footer>MENU</footer>"""


class Site(ThreadingHTTPServer):
    """A page is (status, headers, body), or a function of the handler."""

    def __init__(self, tls=None):
        self.pages, self.requests, self.closing = {}, [], threading.Event()
        site = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                site.requests.append((self.path, dict(self.headers)))
                page = site.pages.get(self.path, (200, {}, b"hello"))
                with suppress(OSError):
                    page(self) if callable(page) else self.answer(*page)

            def answer(self, status, headers, body):
                self.send_response(status)
                for pair in headers.items():
                    self.send_header(*pair)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *args):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.port = self.server_address[1]
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def url(self, path="/", host="127.0.0.1"):
        return f"http://{host}:{self.port}{path}"

    def serving(self, body, kind, status=200, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        self.pages["/page"] = (status, {"Content-Type": kind, **headers}, body)
        return self.url("/page")

    def redirecting(self, path, location):
        self.pages[path] = (302, {"Location": location, "Set-Cookie": "id=1"}, b"")
        return self.url(path)

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()


@pytest.fixture
def site():
    with Site() as server:
        yield server


@pytest.fixture
def other():
    with Site() as server:
        yield server


@pytest.fixture(autouse=True)
def looked_up(monkeypatch):
    names, real = [], socket.getaddrinfo

    def look_up(host, *args, **options):
        names.append(host)
        if host not in ("127.0.0.1", b"127.0.0.1") and not host.endswith(".test"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real("127.0.0.1", *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return names


def fetch(url, connect=lambda host, port: ALLOWED):
    return asyncio.run(web_fetch.fetch({"url": url}, CallContext("root", Path(), connect=connect)))


def failure(url, *connect):
    try:
        output = fetch(url, *connect)
    except ConjureError as error:
        return str(error)
    assert output.is_error, output.text
    return output.text


@pytest.mark.parametrize("holder", ["<main>{}</main>", "<div>{}</div>", "<article>{}</article>"])
def test_a_page_keeps_its_structure_and_loses_menus_and_hidden_text(holder):
    text = main_text(AROUND.format(holder.format(CONTENT)), "https://a.test/docs/x/page")
    assert text.startswith("# Tax\n\n## Rates\n\nLoose text.") and text.endswith("Faint.\n\n## Last")
    assert "See [the **list**](https://a.test/docs/list%20%28new%29.html), which" in text
    assert "| Books | 6 |" in text and "```\ndef vat(a_b):\n    return a_b * 2\n```" in text
    assert "UNSEEN" not in text and "MENU" not in text


def test_pages_that_are_no_single_article_lose_nothing():
    links = "".join(f'<li><a href="p{n}">Part {n}</a>' for n in range(40))
    assert main_text(f"<ul>{links}</ul>", "http://a.test/").count("](http://a.test/p") == 40
    posts = "".join(f"<article><h2>Post {n}</h2><p>One.</p><p>Two.</p></article>" for n in range(3))
    assert main_text(posts, "http://a.test/").count("## Post") == 3
    assert main_text("<main><p>Do it.</p><aside>Not on Sundays.</aside></main>", "").endswith("Sundays.")
    moved = '<meta http-equiv="Refresh" content="0; URL=/new">'
    assert main_text(moved, "http://a.test/old") == "[This page sends a browser on to http://a.test/new]"


@pytest.mark.parametrize("holder", ["main", "div"])
def test_nested_markup_keeps_its_order(holder):
    page = """<p>Run <code>cc &amp;amp; <em>out</em></code> or <code><a href="/m?a&amp;copy=1">make</a></code>
    first, and then wait until the build has come to its end.</p>
    <a href="/c"><h3>Card</h3><p>About it.</p></a>"""
    text = " ".join(main_text(f"<{holder}>{page}</{holder}>", "http://a.test/").split())
    assert text.startswith("Run `cc &amp; out` or [make](http://a.test/m?a&copy=1) first")
    assert text.endswith("### [Card](http://a.test/c) About it.")


def test_what_is_left_out_of_a_page_is_said():
    aside = f"<aside>{'Something else. ' * 10}</aside>"
    assert "was left out" in main_text(f"<p>{'The story. ' * 10}</p>{aside}", "")
    assert main_text(f"<p>Start.</p>{'<b>' * 3000}<p>End.</p>", "").startswith("[Cut: ")


@pytest.mark.slow
def test_html_is_extracted_in_its_own_process_and_an_empty_page_is_an_error(site, tmp_path, monkeypatch):
    (tmp_path / "trafilatura.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    page = '<!DOCTYPE html><meta charset="windows-1251"><p>Привет, как ваши дела?</p>'.encode("cp1251")
    assert fetch(site.serving(page, "")).text == "Привет, как ваши дела?"
    assert "may need JavaScript" in failure(
        site.serving(b"<div id=app></div><script>go()</script>", "text/html")
    )
    assert "body is empty" in failure(site.serving(b"", "text/html"))
    monkeypatch.setattr(web_content, "EXTRACT_S", 0.001)
    assert "not found within" in failure(site.serving(b"<p>Slow.</p>", "text/html"))


@pytest.mark.parametrize(
    ("kind", "encoding"),
    [
        ("application/json", "utf-8"),
        ("text/plain", "utf-8-sig"),
        ("text/plain", "utf-16"),
        ("text/csv; charset=ISO-8859-1", "cp1252"),
        ("text/plain; charset=hex", "utf-8"),
        ("text/plain; charset=nonsense", "utf-8"),
    ],
)
def test_text_comes_as_it_is(site, kind, encoding):
    text = '{"price":  "5 €", "note": "<b>café</b>"}\n'
    assert (
        fetch(site.serving(gzip.compress(text.encode(encoding)), kind, Content_Encoding="gzip")).text == text
    )


@pytest.mark.parametrize(("form", "kind"), [("PNG", "image/png"), ("PDF", "application/pdf")])
def test_an_image_or_pdf_is_a_file_unless_it_is_damaged_or_too_large(site, monkeypatch, form, kind):
    Image.new("RGB", (40, 30), "red").save(saved := io.BytesIO(), form)
    monkeypatch.setattr(web_content, "MAX_TEXT_BYTES", 50)
    [file] = fetch(site.serving(data := saved.getvalue(), "application/octet-stream")).files
    assert (file.data, file.media_type, file.name) == (data, kind, "page")
    assert "damaged" in failure(site.serving(b"<p>Log in.</p>", kind))
    monkeypatch.setattr(web_content, "MAX_FILE_BYTES", 60)
    assert "the most that is fetched" in failure(site.serving(data, kind))


def test_a_body_is_bounded_after_decompression(site):
    def endless(handler):
        handler.answer(200, {"Content-Encoding": "gzip"}, b"")
        while not site.closing.is_set():
            handler.wfile.write(gzip.compress("€".encode() * 2**20))

    site.pages["/"] = endless
    note, text = fetch(site.url()).text.split("\n")
    assert note.startswith("[Cut: the page is over 5 MiB")
    assert text == "€" * (web_content.MAX_TEXT_BYTES // 3)


def test_a_failure_is_an_error_that_names_its_cause(site):
    said = failure(site.serving(b"Slow down.", "text/plain", 429, Retry_After="30"))
    assert said == "The server answered HTTP 429 Too Many Requests.\nRetry-After: 30\nSlow down."
    assert "binary file (application/zip)" in failure(site.serving(b"PK\3\4\0\0", "application/zip"))
    assert "complete message body" in failure(site.serving(b"Half", "text/plain", Content_Length="8"))
    assert "failed" in failure(
        site.serving(gzip.compress(b"Half")[:-6], "text/plain", Content_Encoding="gzip")
    )
    assert "not asked for" in failure(site.serving(b"x", "text/plain", Content_Encoding="gzip, gzip"))
    assert "was not found" in failure(site.url(host="nowhere.invalid"))
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert "refused" in failure(f"http://127.0.0.1:{unheard.getsockname()[1]}/")


def test_a_server_that_stalls_is_left(site, monkeypatch):
    site.pages["/"] = lambda handler: (handler.answer(200, {}, b"Some"), site.closing.wait())
    monkeypatch.setattr(web_fetch, "TOTAL_S", 0.3)
    assert "did not arrive within" in failure(site.url())


def test_each_hop_is_permitted_and_carries_no_login_cookie_or_proxy(site, other, tmp_path, monkeypatch):
    (tmp_path / ".netrc").write_text("default login me password dummy")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, other.url())
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    site.redirecting("/caf%C3%A9%20x?q=%2F", "next")
    site.redirecting("/next", site.url("/end", "b.test"))
    hops = []
    output = fetch(site.url("/café x?q=%2F#part", "Bü.Test."), lambda *hop: hops.append(hop) or ALLOWED)
    assert output.text == f"[Redirected to {site.url('/end', 'b.test')}]\nhello"
    assert hops == [(host, site.port) for host in ("xn--b-eha.test", "xn--b-eha.test", "b.test")]
    assert [headers["Host"] for _, headers in site.requests] == [f"{host}:{port}" for host, port in hops]
    assert {name for _, sent in site.requests for name in sent} == {"Host", *web_fetch._HEADERS}
    assert not other.requests


def test_a_redirect_is_held_to_the_rules_of_a_first_url(site, other, looked_up):
    def only_site(host, port):
        return ALLOWED if port == site.port else {"ok": False, "error": "No."}

    away = other.url("/x", "away.test")
    assert f"{away!r}. That is another domain" in failure(site.redirecting("/", away), only_site)
    assert failure(away, only_site) == "No."
    assert "https:// or http://" in failure(site.redirecting("/", "file:///notes.txt"))
    assert "user name" in failure(site.redirecting("/", other.url(host="me:pw@127.0.0.1")))
    assert "no URL" in failure(site.redirecting("/", "http://[oops"))
    said = failure(
        site.redirecting("/", other.url()), lambda _, port: ALLOWED | {"by_name": port == site.port}
    )
    assert "private address" in said
    assert not other.requests and "away.test" not in looked_up
    site.requests.clear()
    assert "more than 10 times" in failure(site.redirecting("/", "/"))
    assert len(site.requests) == 11


@pytest.mark.parametrize(
    "address",
    [
        "10.0.0.1",
        "127.0.0.1",
        "0.0.0.0",
        "100.64.0.1",
        "169.254.1.1",
        "fe80::1%lo",
        "fc00::1",
        "::ffff:10.0.0.1",
    ],
)
def test_the_address_check_passes_a_private_address_only_by_name(address):
    assert addresses.permitted("a.test", [address, "93.184.216.34"], by_name=False) == ["93.184.216.34"]
    assert addresses.permitted("a.test", [address], by_name=True) == [address]
    with pytest.raises(ToolError, match="private address"):
        addresses.permitted("a.test", [address], by_name=False)


def self_signed(folder, name):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, subject = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={name}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    draft = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    signed = draft.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), False).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (path := folder / "site.pem").write_bytes(signed.public_bytes(pem) + secret)
    return path


def test_tls_is_checked_against_the_name_which_is_looked_up_once(tmp_path, monkeypatch, looked_up):
    tls, greeted = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(certificate := self_signed(tmp_path, "docs.test"))
    tls.sni_callback = lambda _, name, context: greeted.append(name)
    with Site(tls) as site:
        assert "certificate is not trusted" in failure(f"https://docs.test:{site.port}/")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert "mismatch" in failure(f"https://wrong.test:{site.port}/")
        assert not site.requests
        looked_up.clear()
        assert fetch(f"https://docs.test:{site.port}/").text == "hello"
    assert greeted[-1] == "docs.test" and looked_up.count("docs.test") == 1


def get(url):
    return "WebFetch", {"url": url}


def test_a_session_asks_once_for_each_domain_even_across_a_resume(sessions, site, other):
    rt = sessions.open({"tools": ["web"]})
    [call] = asked(rt, get(site.url("/a")), get(site.url("/b")))
    rt = sessions.restart(rt)
    assert not site.requests
    rt.approve(call, "session")
    assert last_results(rt) == ["hello", "hello"]
    rt = sessions.restart(rt)
    [told] = do(rt, get(site.redirecting("/c", other.url("/d"))))
    assert other.url("/d") in told and not other.requests
    [call] = asked(rt, get(other.url("/d")))
    rt.approve(call, "session")
    assert last_results(rt) == ["hello"]
    assert do(rt, get(site.url("/c"))) == [f"[Redirected to {other.url('/d')}]\nhello"]
    assert [path for path, _ in site.requests] == ["/a", "/b", "/c", "/c"]
    assert [event.port for event in logged(rt, "connected")] == [site.port] * 3 + [
        other.port,
        site.port,
        other.port,
    ]


def test_only_a_domain_that_is_allowed_by_name_leads_to_a_private_address(sessions, site):
    permissions = {"Network(docs.test)": "allow", "Network(*.wild.test)": "allow", "Network(no.test)": "deny"}
    rt = sessions.open({"tools": ["web"], "permissions": permissions}, auto_approve=True)
    hosts = ("docs.test", "a.wild.test", "new.test", "no.test")
    named, wild, waived, denied = do(rt, [get(site.url(host=host)) for host in hosts])
    assert (
        named == "hello" and "private address" in wild and "private address" in waived and "denied" in denied
    )
    assert len(site.requests) == 1


@pytest.mark.skipif(not probe("/usr/bin:/bin"), reason="needs bubblewrap")
def test_one_grant_serves_the_shell_and_the_fetch(sessions, site):
    permissions = {f"Network(127.0.0.1:{site.port})": "allow", "Bash": "allow"}
    rt = sessions.open({"tools": ["web", "Bash"], "permissions": permissions})
    request = f"printf 'GET {site.url()} HTTP/1.1\\r\\n\\r\\n' >&3"
    command = f"port=${{HTTP_PROXY##*:}}; exec 3<>/dev/tcp/127.0.0.1/${{port%/}}; {request}; cat <&3"
    fetched, ran = do(rt, get(site.url()), ("Bash", {"command": command}))
    assert fetched == "hello" and ran.endswith("hello")


def test_a_fetched_image_reaches_the_log(sessions, site):
    Image.new("RGB", (40, 30), "red").save(saved := io.BytesIO(), "PNG")
    rt = sessions.open({"tools": ["web"], "permissions": {"Network(127.0.0.1)": "allow"}})
    [shown] = do(rt, get(site.serving(saved.getvalue(), "image/png")))
    assert "page" in shown and "image" in shown, shown
