// The script API for JavaScript. `__conjure.give` hands over one answer; V8 then runs the script until it
// can only wait, and `__conjure.take` collects what it did.
globalThis.__conjure = ((settings) => {
  const { stringify } = JSON;
  const waiting = new Map();
  let requests = [], reads = {}, funds = {}, outcome = {}, nextId = 0, calls = 0, chars = 0;

  const lineOf = (error) => Number(/script\.js:(\d+)/.exec(error?.stack ?? "")?.[1]) || null;
  Error.stackTraceLimit = 30;

  // JSON.stringify would turn each of these into null or {} without a word.
  const strict = (key, value) => {
    const where = key ? `'${key}'` : "a value";
    if (value instanceof Promise) throw new TypeError(`${where} was never awaited`);
    if (typeof value === "function" || value instanceof Map || value instanceof Set)
      throw new TypeError(`${where} is a ${value.constructor.name}, which JSON cannot hold`);
    if (typeof value === "number" && !Number.isFinite(value))
      throw new TypeError(`${where} is ${value}, which JSON cannot hold`);
    return value;
  };

  function count(size) {
    chars += size;
    if (++calls <= settings.calls && chars <= settings.chars) return;
    if (!outcome.flooded) outcome = { done: true, flooded: true, line: lineOf(new Error()) };
    throw new RangeError("too many calls");
  }

  function request(op, scope, args, options) {
    const text = stringify({ op, scope, args, options: options ?? {}, line: lineOf(new Error()) }, strict);
    count(text.length);
    requests.push(text);
  }

  function ask(op, scope, first, options) {
    request(op, scope, [first], options);
    return new Promise((resolve) => waiting.set(nextId++, resolve));
  }

  function read(scope, what) {
    count(0);
    reads[scope] = funds[scope];
    return funds[scope][what];
  }

  const show = (value) =>
    value instanceof Error || typeof value !== "object" ? String(value) : stringify(value);
  const parallel = async (thunks) =>
    await Promise.all(Array.from(thunks, (thunk) => (thunk instanceof Promise ? thunk : thunk())));
  const pipeline = async (items, ...stages) =>
    await Promise.all(
      Array.from(items, async (item, index) => {
        let value = item;
        for (const stage of stages) {
          value = await stage(value, item, index);
          if (value === null || value === undefined) return null;
        }
        return value;
      }),
    );

  const api = (scope) => ({
    agent: (prompt, options) => ask("agent", scope, prompt, options),
    workflow: async (name, body, options) => await body(api(await ask("workflow", scope, name, options))),
    changes: (label, options) => ask("changes", scope, label, options),
    merge: (label, options) => ask("merge", scope, label, options),
    phase: (title) => request("phase", scope, [title]),
    log: (...parts) => request("log", scope, parts.map(show)),
    finding: (...parts) => request("finding", scope, parts),
    budget: {
      total: read(scope, "total"),
      spent: () => read(scope, "spent"),
      remaining: () => read(scope, "remaining") ?? Infinity,
    },
    parallel,
    pipeline,
  });

  // Nothing that a script can observe may differ between two executions.
  let now = settings.epoch * 1000;
  const LiveDate = Date;
  globalThis.Date = LiveDate.prototype.constructor = new Proxy(LiveDate, {
    construct: (target, args, kind) => Reflect.construct(target, args.length ? args : [now], kind),
    apply: () => new LiveDate(now).toString(),
  });
  LiveDate.now = () => Math.floor(now);
  let seed = 1;
  Math.random = () => (seed = (seed * 48271 + 1_000_000_007) % 2147483647) / 2147483647;
  const live = ["Temporal", "SharedArrayBuffer", "Atomics", "WeakRef", "FinalizationRegistry", "WebAssembly"];
  for (const name of live) delete globalThis[name];
  delete Intl.DateTimeFormat;

  const timers = new Set();
  let lastTimer = 0;
  globalThis.__timer_manager = undefined;
  globalThis.clearTimeout = (timer) => void timers.delete(timer);
  globalThis.setTimeout = (callback, delay = 0, ...args) => {
    if (typeof callback !== "function") throw new TypeError("setTimeout() takes a function, and then a delay");
    const timer = ++lastTimer, ms = Math.max(Number(delay), 0), end = now + ms;
    const slept = ms === 0 ? Promise.resolve() : ask("sleep", "", Number.isFinite(ms) ? ms / 1000 : null);
    timers.add(timer);
    slept.then(() => {
      if (outcome.done || !timers.delete(timer)) return;
      now = Math.max(now, end);
      return callback(...args);
    }).catch((error) => {
      if (!outcome.done) outcome = { done: true, error: show(error), line: lineOf(error) };
    });
    return timer;
  };

  async function run(script) {
    const top = api("");
    Object.assign(globalThis, top);
    for (const level of ["log", "info", "warn", "error", "debug"]) console[level] = top.log;
    let ended;
    try {
      ended = { result: stringify((await script()) ?? null, strict) };
    } catch (error) {
      ended = { error: show(error), line: lineOf(error) };
    }
    if (!outcome.done) outcome = { done: true, ...ended };
  }

  return {
    script: null,
    give(text) {
      const answer = JSON.parse(text);
      [requests, reads, funds, calls, chars] = [[], {}, answer.funds, 0, 0];
      if (answer.id === null) {
        globalThis.args = answer.value;
        run(this.script);
      } else {
        waiting.get(answer.id)(answer.value);
        waiting.delete(answer.id);
      }
    },
    take: () => stringify({ requests, reads, ...outcome }),
  };
})(SETTINGS);
