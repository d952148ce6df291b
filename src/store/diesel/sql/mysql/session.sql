-- docs/store.md explains the notation.

-- name: server
-- A server lists only the variables that it has.
SHOW SESSION VARIABLES WHERE Variable_name IN (
    'binlog_format', 'innodb_read_only', 'log_bin', 'max_allowed_packet', 'pseudo_thread_id',
    'read_only', 'version', 'wait_timeout', 'wsrep_on', 'group_replication_consistency',
    'group_replication_group_name', 'group_replication_single_primary_mode',
    'group_replication_start_on_boot'
);

-- name: online_member
SELECT 1 AS found FROM performance_schema.replication_group_members
WHERE member_id = @@server_uuid AND member_state = 'ONLINE';

-- name: busy_sessions
SELECT id AS session_id FROM information_schema.processlist
WHERE id IN (:session_ids) AND id <> CONNECTION_ID() AND command <> 'Sleep';

-- name: lock_migrations
SELECT GET_LOCK('idempotency_migrations', 5) AS locked;

-- name: version
SELECT MAX(version) AS version FROM idempotency_migrations;

-- name: probe_tables
SELECT 1 AS found FROM idempotency_records, idempotency_leases WHERE FALSE;

-- name: probe_write
DELETE FROM idempotency_records WHERE id = :id AND state = 0;
