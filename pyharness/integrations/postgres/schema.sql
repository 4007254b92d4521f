-- Format 1. A commit, a claim and a reservation are one statement each: one round trip, and no transaction
-- for a frozen worker to leave open.

CREATE TABLE pyharness.format AS SELECT 1 AS version;

-- The index. Only `owner`, `epoch`, `executing` and `version` cannot be worked out from the events.
CREATE TABLE pyharness.runs (
    run text COLLATE "C" PRIMARY KEY,
    alias text COLLATE "C",
    name text NOT NULL,
    status text NOT NULL,
    session text COLLATE "C",
    position bigint,
    created_us bigint NOT NULL,
    updated_us bigint NOT NULL,
    events bigint NOT NULL,
    head text NOT NULL,
    erased boolean NOT NULL,
    pending boolean NOT NULL,
    owner bigint,                -- the key of its advisory lock: when it first connected, in microseconds
    epoch bigint NOT NULL,       -- rises whenever the run is claimed or its owner is fenced off
    executing boolean NOT NULL,  -- keeps other owners out of the session
    version bigint NOT NULL      -- the cursor of the last segment, if the run has joined a session
);
CREATE UNIQUE INDEX runs_by_alias ON pyharness.runs (alias) WHERE alias IS NOT NULL;
CREATE UNIQUE INDEX runs_by_position ON pyharness.runs (session, position) WHERE session IS NOT NULL;
CREATE INDEX runs_by_version ON pyharness.runs (session, version) WHERE position IS NOT NULL;
CREATE INDEX runs_executing ON pyharness.runs (session) WHERE executing;
CREATE INDEX runs_pending ON pyharness.runs (run) WHERE pending;
CREATE INDEX runs_unfinished ON pyharness.runs (status) WHERE status <> 'completed';

-- The events that one flush stored for one run. Cursors are drawn before the commit, so they can have gaps.
CREATE TABLE pyharness.segments (
    cursor bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    run text COLLATE "C" NOT NULL,
    seal text,
    data bytea NOT NULL
);
CREATE INDEX segments_by_run ON pyharness.segments (run, cursor);

CREATE TABLE pyharness.business_keys (
    key text COLLATE "C" PRIMARY KEY,
    run text COLLATE "C" NOT NULL,
    step text NOT NULL
);
CREATE INDEX business_keys_by_run ON pyharness.business_keys (run);

-- ANALYZE would keep samples of what erasure removes.
ALTER TABLE pyharness.runs ALTER alias SET STATISTICS 0, ALTER session SET STATISTICS 0;
ALTER TABLE pyharness.segments ALTER data SET STATISTICS 0;
ALTER TABLE pyharness.business_keys ALTER key SET STATISTICS 0;

-- A run's row as an archive has it.
CREATE FUNCTION pyharness.archived(r pyharness.runs) RETURNS text LANGUAGE sql STABLE
RETURN (to_jsonb(r) - '{owner,epoch,executing,version}'::text[])::text;

-- An owner is alive while it holds its lock. A restart drops every lock, so those from before it get a
-- moment to come back. The asker's own lock would not stand in its way, so it names itself as `me`.
CREATE FUNCTION pyharness.alive(owner bigint, me bigint DEFAULT 0) RETURNS boolean LANGUAGE sql
RETURN owner IS NOT NULL AND (
    owner = me
    OR NOT pg_try_advisory_xact_lock_shared(owner)
    OR (owner < extract(epoch FROM pg_postmaster_start_time()) * 1e6
        AND clock_timestamp() < pg_postmaster_start_time() + interval '5 s')
);

-- Whoever changes a run first locks its session, or else its id. So a session's versions rise in order of
-- commit. Taking locks in order avoids deadlock, and having 1,024 in all bounds the server's lock table.
CREATE FUNCTION pyharness.slot(name text) RETURNS integer LANGUAGE sql IMMUTABLE RETURN hashtext(name) & 1023;
CREATE FUNCTION pyharness.lock(names text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(1887004769, slot)
    FROM (SELECT DISTINCT pyharness.slot(name) AS slot FROM unnest(names) AS name ORDER BY 1) AS slots;
END $$;

-- Fences off the other owners who were executing in a run's session, or says why not.
CREATE FUNCTION pyharness.clear_session(r pyharness.runs, me bigint, steal boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    rival text;
BEGIN
    SELECT run INTO rival FROM pyharness.runs
    WHERE session = r.session AND executing AND owner <> me AND run <> r.run
        AND NOT steal AND pyharness.alive(owner);
    IF FOUND THEN
        RETURN format('another owner is executing run %s of this session; wait for it to finish', rival);
    END IF;
    UPDATE pyharness.runs SET owner = NULL, executing = false, epoch = epoch + 1
    WHERE session = r.session AND executing AND owner <> me AND run <> r.run;
    RETURN NULL;
END $$;

-- Stores a segment, and the row of the run that it leads to.
CREATE FUNCTION pyharness.put(r pyharness.runs, events bytea, signed text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pyharness.segments (run, seal, data) VALUES (r.run, signed, events) RETURNING cursor INTO r.version;
    IF r.position IS NULL THEN
        r.version := 0;  -- so that no index changes
    END IF;
    UPDATE pyharness.runs
    SET (alias, status, session, position, updated_us, events, head, erased, pending, owner, epoch, executing, version)
        = (r.alias, r.status, r.session, r.position, r.updated_us, r.events, r.head, r.erased, r.pending, r.owner,
           r.epoch, r.executing, r.version)
    WHERE run = r.run;
    IF NOT FOUND THEN
        INSERT INTO pyharness.runs SELECT r.*;
    END IF;
END $$;

-- Stores each batch or says why not. A conflict is found before the batch changes a row, so it fails no other.
CREATE FUNCTION pyharness.commit(me bigint, batches jsonb, payloads bytea) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    batch jsonb;
    payload bytea;
    r pyharness.runs;
    held record;
    conflict text;
    conflicts text[] := '{}';
    start integer := 1;
BEGIN
    IF jsonb_array_length(batches) > 1 OR batches #>> '{0,alias}' IS NOT NULL THEN
        PERFORM pyharness.lock(array_agg(coalesce(b ->> 'session', b ->> 'run')) || array_agg(b ->> 'alias'))
        FROM jsonb_array_elements(batches) AS b;
    ELSE  -- one lock needs no order, and an expression costs far less than a query
        conflict := pg_advisory_xact_lock(1887004769,
            pyharness.slot(coalesce(batches #>> '{0,session}', batches #>> '{0,run}')));
    END IF;
    FOR at IN 0 .. jsonb_array_length(batches) - 1 LOOP
        batch := batches -> at;
        payload := substr(payloads, start, (batch -> 'bytes')::integer);
        start := start + length(payload);
        r := jsonb_populate_record(r, batch);
        r.owner := CASE WHEN NOT (batch -> 'release')::boolean THEN me END;
        conflict := NULL;
        SELECT epoch, events INTO held FROM pyharness.runs WHERE run = r.run;
        IF payload = '' THEN
            NULL;  -- it only gives the run up
        ELSIF held.epoch <> r.epoch OR coalesce(held.events, 0) <> (batch -> 'first')::bigint THEN
            -- Unless this very batch was stored, and the answer was lost. An owner that has been replaced
            -- since must still stop.
            IF (held.epoch <> r.epoch AND r.owner = me)
                OR NOT EXISTS (SELECT FROM pyharness.segments WHERE run = r.run AND data = payload) THEN
                conflict := format('run %s has been taken over by another owner', r.run);
            END IF;
        ELSE
            IF batch ->> 'steal' IS NOT NULL THEN
                SELECT format('run %s took this turn of the session first; try again', run) INTO conflict
                FROM pyharness.runs WHERE session = r.session AND position = r.position;
            END IF;
            IF held.epoch IS NULL AND r.alias IS NOT NULL THEN
                PERFORM FROM pyharness.runs WHERE alias = r.alias;
                conflict := CASE WHEN FOUND THEN 'another run has this run id already' ELSE conflict END;
            END IF;
            IF held.epoch IS NULL AND batch ->> 'seal' IS NULL THEN
                -- One unsigned run would fail `verify --key` for good.
                PERFORM WHERE (SELECT seal FROM pyharness.segments ORDER BY cursor LIMIT 1) IS NOT NULL
                    AND (SELECT seal FROM pyharness.segments ORDER BY cursor DESC LIMIT 1) IS NOT NULL;
                conflict := CASE WHEN FOUND THEN 'this store is signed, so give a key to sign what is added to it'
                    ELSE conflict END;
            END IF;
            IF conflict IS NULL AND batch ->> 'steal' IS NOT NULL THEN
                conflict := pyharness.clear_session(r, me, (batch -> 'steal')::boolean);
            END IF;
            IF conflict IS NULL THEN
                PERFORM pyharness.put(r, payload, batch ->> 'seal');
            END IF;
        END IF;
        IF payload = '' OR conflict IS NOT NULL THEN
            UPDATE pyharness.runs SET owner = NULL, executing = false WHERE run = r.run AND epoch = r.epoch;
        END IF;
        conflicts := array_append(conflicts, conflict);
    END LOOP;
    RETURN to_jsonb(conflicts);
END $$;

-- Makes `me` a run's owner, or says why not. If that has happened since epoch `seen`, the answer was lost.
CREATE FUNCTION pyharness.claim(
    me bigint, id text, seen bigint, foreground boolean, steal boolean, OUT conflict text, OUT r pyharness.runs
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pyharness.lock(ARRAY[coalesce(session, run)]) FROM pyharness.runs WHERE run = id;
    SELECT * INTO r FROM pyharness.runs WHERE run = id;
    IF r.owner = me AND r.epoch > seen THEN
        RETURN;
    ELSIF r.owner = me OR (NOT steal AND pyharness.alive(r.owner)) THEN
        conflict := format('run %s has a live owner; wait for it to finish', id);
    ELSIF foreground THEN
        conflict := pyharness.clear_session(r, me, steal);
    END IF;
    IF conflict IS NULL THEN
        UPDATE pyharness.runs SET owner = me, executing = foreground AND position IS NOT NULL, epoch = epoch + 1
        WHERE run = id RETURNING * INTO r;
    END IF;
END $$;

-- Gives a key to a step if it is free or held by the old one, and returns its holder. A key without its run
-- could never be erased, so for such a run it returns no row.
CREATE FUNCTION pyharness.reserve(wanted text, id text, path text, old_id text, old_path text)
RETURNS SETOF pyharness.business_keys LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pyharness.lock(ARRAY[coalesce(session, run)]) FROM pyharness.runs WHERE run = id;
    IF EXISTS (SELECT FROM pyharness.runs WHERE run = id AND NOT erased) THEN
        INSERT INTO pyharness.business_keys AS held VALUES (wanted, id, path)
        ON CONFLICT (key) DO UPDATE SET run = id, step = path WHERE (held.run, held.step) = (old_id, old_path);
        RETURN QUERY SELECT * FROM pyharness.business_keys WHERE key = wanted;
    END IF;
END $$;
