-- Safe to run twice, and beside running replicas.
-- From here on, `state` can also be 128: released, with its fingerprint kept.

-- While a record's outcome is open, its expiry lies 365,000 days further out.
UPDATE idempotency_records SET expires_at = strftime('%Y-%m-%d %H:%M:%f', expires_at, '+365000 days')
WHERE state IN (2, 32) AND expires_at < '2500-01-01';

INSERT OR IGNORE INTO idempotency_migrations (version) VALUES (2);
