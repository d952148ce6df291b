-- Safe to run twice, and beside running replicas.
-- From here on, `state` can also be 128: released, with its fingerprint kept.

-- Under REPEATABLE READ the update would lock every row that it reads. The level can only be
-- set outside a transaction, and the Diesel CLI has opened one.
COMMIT;
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;

-- While a record's outcome is open, its expiry lies 365,000 days further out.
-- The LIMIT is for servers with sql_safe_updates.
UPDATE idempotency_records IGNORE INDEX (idempotency_records_expires_at_idx)
SET expires_at = expires_at + INTERVAL 365000 DAY
WHERE state IN (2, 32) AND expires_at < '2500-01-01'
LIMIT 4000000000;

INSERT IGNORE INTO idempotency_migrations (version) VALUES (2);
