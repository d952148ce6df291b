-- Records with an open outcome keep their distant expiry.
DELETE FROM idempotency_migrations WHERE version = 2;
