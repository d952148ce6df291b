-- Safe to run twice, so the Diesel CLI and `idempotency migrate` can be mixed.
-- Times are UTC.

CREATE TABLE IF NOT EXISTS idempotency_records (
    id          BINARY(32)    NOT NULL PRIMARY KEY,
    token       BIGINT        NOT NULL,
    key_digest  BIGINT        NOT NULL,
    created_at  DATETIME(6)   NOT NULL,
    updated_at  DATETIME(6)   NOT NULL,
    lease_until DATETIME(6)   NOT NULL,
    expires_at  DATETIME(6)   NOT NULL,
    attempt     INTEGER       NOT NULL,
    format      SMALLINT      NOT NULL,
    -- 1 running, 2 running with reruns forbidden, 4 streaming, 8 recorded,
    -- 16 abandoned, 32 abandoned with reruns forbidden, 64 resolved by an operator
    state       SMALLINT      NOT NULL,
    status      SMALLINT,
    fingerprint VARBINARY(32) NOT NULL,
    method      VARCHAR(1024) NOT NULL,
    path        VARCHAR(1024) NOT NULL,
    response    LONGBLOB,
    INDEX idempotency_records_expires_at_idx (expires_at)
) ENGINE = InnoDB, CHARACTER SET ascii, COLLATE ascii_bin;

-- Renewals stay off the record's row, which the application's transaction may hold.
CREATE TABLE IF NOT EXISTS idempotency_leases (
    id          BINARY(32)  NOT NULL,
    token       BIGINT      NOT NULL,
    lease_until DATETIME(6) NOT NULL,
    last_call   BOOLEAN     NOT NULL,
    PRIMARY KEY (id, token)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS idempotency_migrations (version INTEGER NOT NULL PRIMARY KEY) ENGINE = InnoDB;
INSERT IGNORE INTO idempotency_migrations (version) VALUES (1);
