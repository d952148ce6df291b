-- Safe to run twice, so the Diesel CLI and `idempotency migrate` can be mixed.
-- Times are UTC, as 'YYYY-MM-DD HH:MM:SS.SSS'.

CREATE TABLE IF NOT EXISTS idempotency_records (
    id          BLOB    NOT NULL PRIMARY KEY,
    token       BIGINT  NOT NULL,
    key_digest  BIGINT  NOT NULL,
    created_at  TEXT    NOT NULL,
    updated_at  TEXT    NOT NULL,
    lease_until TEXT    NOT NULL,
    expires_at  TEXT    NOT NULL,
    attempt     INTEGER NOT NULL,
    format      INTEGER NOT NULL,
    -- 1 running, 2 running with reruns forbidden, 4 streaming, 8 recorded,
    -- 16 abandoned, 32 abandoned with reruns forbidden, 64 resolved by an operator
    state       INTEGER NOT NULL,
    status      INTEGER,
    fingerprint BLOB    NOT NULL,
    method      TEXT    NOT NULL,
    path        TEXT    NOT NULL,
    response    BLOB
);

CREATE INDEX IF NOT EXISTS idempotency_records_expires_at_idx ON idempotency_records (expires_at);

CREATE TABLE IF NOT EXISTS idempotency_leases (
    id          BLOB    NOT NULL,
    token       BIGINT  NOT NULL,
    lease_until TEXT    NOT NULL,
    last_call   BOOLEAN NOT NULL,
    PRIMARY KEY (id, token)
);

CREATE TABLE IF NOT EXISTS idempotency_migrations (version INTEGER NOT NULL PRIMARY KEY);
INSERT OR IGNORE INTO idempotency_migrations (version) VALUES (1);
