-- docs/store.md explains the notation.

-- name: server
-- `tuned` says whether the session began with the store's settings.
SELECT pg_backend_pid() AS session_id,
    current_setting('server_version') AS version, version() AS product,
    (to_regclass('pg_dist_shard') IS NOT NULL)::integer AS has_citus,
    current_setting('transaction_read_only') AS read_only,
    (SELECT count(*) FROM pg_settings
     WHERE name = 'enable_bitmapscan' AND source = 'client' AND setting = 'off') AS tuned,
    (SELECT n.nspname::text FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
     WHERE c.oid = to_regclass('idempotency_records')) AS table_schema;

-- name: shards
-- Only where `has_citus`. It has no rows unless the records are distributed.
SELECT s.shardminvalue::integer AS lowest_hash, p.groupid AS worker
FROM pg_dist_shard s JOIN pg_dist_placement p ON p.shardid = s.shardid
WHERE s.logicalrelid = to_regclass(quote_ident(:schema) || '.idempotency_records')
    AND s.shardminvalue IS NOT NULL;

-- name: citus_functions
SELECT DISTINCT f.proname::text AS name FROM pg_proc f JOIN pg_namespace n ON n.oid = f.pronamespace
WHERE n.nspname = :schema AND f.proname IN ('idempotency_write', 'idempotency_renew', 'idempotency_sweep');

-- name: busy_sessions
-- Behind a pooler the same backends serve other clients, whose short statements must not count.
SELECT pid AS session_id FROM pg_stat_activity
WHERE pid = ANY (:session_ids) AND pid <> pg_backend_pid() AND state <> 'idle'
    AND (wait_event = 'SyncRep' OR state_change < statement_timestamp() - interval '100 ms');

-- name: probe_function
SELECT /*schema*/idempotency_record('', 0, 0, 0, 0, 0, '', 0) WHERE FALSE;

-- name: version
SELECT MAX(version) AS version FROM /*schema*/idempotency_migrations;

-- name: probe_tables
SELECT 1 AS found FROM /*schema*/idempotency_records, /*schema*/idempotency_leases WHERE FALSE;

-- name: probe_write
DELETE FROM /*schema*/idempotency_records WHERE id = :id AND state = 0;
