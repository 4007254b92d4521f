-- The index. Only `owner`, `epoch`, `executing` and `version` cannot be worked out from the events.
CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    alias TEXT,
    name TEXT NOT NULL,
    status TEXT NOT NULL,
    session TEXT,
    position INTEGER,
    created_us INTEGER NOT NULL,
    updated_us INTEGER NOT NULL,
    events INTEGER NOT NULL,
    head TEXT NOT NULL,
    erased INTEGER NOT NULL,
    pending INTEGER NOT NULL,    -- it has a request for approval, or a write with no known outcome
    owner TEXT,
    epoch INTEGER NOT NULL,      -- rises whenever the run is claimed or its owner is fenced off
    executing INTEGER NOT NULL,  -- keeps other owners out of the session
    version INTEGER NOT NULL     -- the cursor of the run's last segment
) STRICT, WITHOUT ROWID;

-- Partial, so that a commit writes only the pages that its runs need.
CREATE UNIQUE INDEX runs_by_alias ON runs (alias) WHERE alias IS NOT NULL;
CREATE UNIQUE INDEX runs_by_position ON runs (session, position) WHERE session IS NOT NULL;
CREATE INDEX runs_by_version ON runs (session, version) WHERE position IS NOT NULL;
CREATE INDEX runs_executing ON runs (session) WHERE executing;
CREATE INDEX runs_pending ON runs (id) WHERE pending;
CREATE INDEX runs_unfinished ON runs (status) WHERE status <> 'completed';

-- The events that one flush stored for one run. No row is ever deleted, so no cursor is used twice.
CREATE TABLE segments (
    cursor INTEGER PRIMARY KEY,
    run TEXT NOT NULL,
    seal TEXT,
    data BLOB NOT NULL
) STRICT;
CREATE INDEX segments_by_run ON segments (run);

CREATE TABLE business_keys (key TEXT PRIMARY KEY, run TEXT NOT NULL, step TEXT NOT NULL) STRICT, WITHOUT ROWID;
CREATE INDEX business_keys_by_run ON business_keys (run);
