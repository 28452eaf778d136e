"""The tables. They go in the first schema of the connection's `search_path`."""

VERSION = 1

# One statement, so that replicas which start together take turns, and none sees half of it.
CREATE = f"""
DO $$ BEGIN
PERFORM pg_advisory_xact_lock(hashtext('conjure_store'));
CREATE TABLE IF NOT EXISTS conjure_store (version int PRIMARY KEY, channel text NOT NULL);
IF EXISTS (SELECT FROM conjure_store) THEN RETURN; END IF;

-- Any role may listen on any channel, so the name of ours is as private as the tables.
INSERT INTO conjure_store VALUES ({VERSION}, 'conjure_' || replace(gen_random_uuid()::text, '-', ''));

CREATE TABLE conjure_sessions (
    id bigint PRIMARY KEY,
    name text UNIQUE NOT NULL,
    manifest text NOT NULL DEFAULT '{{}}',
    head bigint NOT NULL DEFAULT 0,   -- how many lines its log has
    size bigint NOT NULL DEFAULT 0,   -- their bytes
    written timestamptz NOT NULL DEFAULT now(),
    epoch bigint NOT NULL DEFAULT 0,  -- rises at each change of owner
    renewed timestamptz,
    lease interval,                   -- from `renewed`; null while it has no owner
    service text,
    due timestamptz                   -- when its service must open it
) WITH (fillfactor = 70);             -- so that a commit updates the row in place, and no index
CREATE INDEX conjure_sessions_due ON conjure_sessions (service, due) WHERE due IS NOT NULL;

-- No foreign key, which would be checked for each line: they are written only with their session's row.
CREATE TABLE conjure_lines (session bigint, seq bigint, line bytea NOT NULL, PRIMARY KEY (session, seq));

CREATE TABLE conjure_parts (
    session bigint REFERENCES conjure_sessions ON DELETE CASCADE,
    kind text,                        -- blob, snapshot or file
    name text,
    piece int,
    data bytea NOT NULL,
    PRIMARY KEY (session, kind, name, piece)
);

CREATE TABLE conjure_commands (       -- on their way to a session's owner
    session bigint REFERENCES conjure_sessions ON DELETE CASCADE,
    id bigint,
    posted timestamptz NOT NULL DEFAULT clock_timestamp(),
    expires timestamptz NOT NULL,
    command bytea NOT NULL,
    receipt bytea,
    PRIMARY KEY (session, id)
);
END $$
"""
