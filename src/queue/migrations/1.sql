-- Paths are text, and lists and statuses are JSON.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    -- Waiting jobs start in this order.
    position INTEGER NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    -- The id of the run or the dataset that the job is about.
    subject INTEGER,
    -- The working folder of its process.
    directory TEXT NOT NULL,
    arguments TEXT NOT NULL,
    devices TEXT NOT NULL,
    -- A run's output_dir and output_name, as one path.
    output TEXT,
    state TEXT NOT NULL,
    status TEXT NOT NULL
) STRICT;

CREATE INDEX jobs_by_state ON jobs (state);

CREATE TABLE folders (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,
    path TEXT NOT NULL,
    UNIQUE (kind, path)
) STRICT;
