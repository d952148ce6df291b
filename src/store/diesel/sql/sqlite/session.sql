-- docs/store.md explains the notation.

-- name: server
SELECT sqlite_version() AS version, file FROM pragma_database_list WHERE name = 'main';

-- name: version
SELECT MAX(version) AS version FROM idempotency_migrations;

-- name: probe_tables
SELECT 1 AS found FROM idempotency_records, idempotency_leases WHERE FALSE;

-- name: probe_write
DELETE FROM idempotency_records WHERE id = :id AND state = 0;
