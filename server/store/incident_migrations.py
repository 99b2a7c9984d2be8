"""The schema of incidents.db, as the migrations that build it.

incidents, search        incident records and their full-text index
hours, kinds, holdings   incident counts by hour, by attack class and by gateway
verdicts                 analysts' verdicts; `outcome` is NULL until the gateway acknowledges one
news                     the incident event log
marks                    named cursors and counters
"""

from server.store.incident_search import TOKENIZER

_SCHEMA_V1 = f"""
CREATE TABLE incidents (
    key INTEGER PRIMARY KEY, kind TEXT NOT NULL, gateway TEXT NOT NULL, id TEXT NOT NULL,
    verdict TEXT NOT NULL, label TEXT, summary TEXT NOT NULL, UNIQUE (gateway, id)
);
CREATE INDEX by_gateway ON incidents (gateway);
CREATE VIRTUAL TABLE search USING fts5 (terms, tokenize = "{TOKENIZER}", detail = none, columnsize = 0);
CREATE TABLE hours (hour INTEGER, kind TEXT, count INTEGER NOT NULL, PRIMARY KEY (hour, kind)) WITHOUT ROWID;
CREATE TABLE kinds (kind TEXT PRIMARY KEY, count INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE holdings (gateway TEXT PRIMARY KEY, stored INTEGER, waiting INTEGER, ongoing INTEGER) WITHOUT ROWID;
CREATE INDEX by_stored ON holdings (stored);
CREATE TABLE verdicts (
    id INTEGER PRIMARY KEY, gateway TEXT NOT NULL, incident TEXT NOT NULL, action TEXT NOT NULL, label TEXT,
    by TEXT NOT NULL, given REAL NOT NULL, outcome TEXT
);
CREATE INDEX by_incident ON verdicts (gateway, incident);
CREATE INDEX pending ON verdicts (gateway) WHERE outcome IS NULL;
CREATE INDEX renamed ON incidents (label) WHERE label IS NOT NULL;
CREATE TABLE news (number INTEGER PRIMARY KEY, gateway TEXT NOT NULL, summary TEXT NOT NULL);
CREATE TABLE marks (name TEXT PRIMARY KEY, number INTEGER)
"""
MIGRATIONS = (_SCHEMA_V1,)
