-- Safe to run twice, so the Diesel CLI and `idempotency migrate` can be mixed.

CREATE TABLE IF NOT EXISTS idempotency_records (
    -- Widest first, so that no row holds padding.
    token       bigint      NOT NULL,
    key_digest  bigint      NOT NULL,
    created_at  timestamptz NOT NULL,
    updated_at  timestamptz NOT NULL,
    lease_until timestamptz NOT NULL,
    expires_at  timestamptz NOT NULL,
    attempt     integer     NOT NULL,
    format      smallint    NOT NULL,
    -- 1 running, 2 running with reruns forbidden, 4 streaming, 8 recorded,
    -- 16 abandoned, 32 abandoned with reruns forbidden, 64 resolved by an operator
    state       smallint    NOT NULL,
    status      smallint,
    id          bytea       PRIMARY KEY,
    fingerprint bytea       NOT NULL,
    method      text        NOT NULL,
    path        text        NOT NULL,
    response    bytea
) WITH (
    -- Room to complete all the claims on a page in place. Each grows to three times its size.
    fillfactor = 30,
    -- Every row is soon deleted, and at its default pace autovacuum falls behind a busy table.
    autovacuum_vacuum_cost_limit = 4000
);

-- Ciphertext does not compress.
ALTER TABLE idempotency_records ALTER COLUMN response SET STORAGE EXTERNAL;

CREATE INDEX IF NOT EXISTS idempotency_records_expires_at_idx ON idempotency_records (expires_at);

-- Renewals stay off the record's row, which a REPEATABLE READ transaction may yet complete.
CREATE TABLE IF NOT EXISTS idempotency_leases (
    token       bigint      NOT NULL,
    lease_until timestamptz NOT NULL,
    last_call   boolean     NOT NULL,
    id          bytea       NOT NULL,
    PRIMARY KEY (id, token)
);

CREATE TABLE IF NOT EXISTS idempotency_migrations (version integer PRIMARY KEY);
INSERT INTO idempotency_migrations (version) VALUES (1) ON CONFLICT DO NOTHING;
