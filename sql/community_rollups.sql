-- With the Community edition, rollups are hierarchical continuous aggregates with policies.
\pset format unaligned
\pset tuples_only on
SET timezone = 'UTC'; SET datestyle = 'ISO'; SET intervalstyle = 'postgres';
SET ROLE regress_owner;
SELECT create_table('c'), append('c', 1, 1, 1, 50);
SELECT DISTINCT kind FROM timecrypt.rollups;
SELECT view_name, materialized_only FROM timescaledb_information.continuous_aggregates ORDER BY 1;
SELECT count(*) FROM tc_c.dirty;

CREATE TEMP VIEW policies AS
SELECT job_id, schedule_interval, owner FROM timescaledb_information.jobs
WHERE proc_name = 'policy_refresh_continuous_aggregate';
SELECT schedule_interval, owner FROM policies;
SELECT min(job_id) AS finer, max(job_id) AS coarser FROM policies \gset
CALL run_job(:finer);
SELECT read('c', request(1, 0, 768, 1)) OFFSET 2;
CALL run_job(:coarser);
SELECT read('c', request(1, 0, 768, 1)) OFFSET 2;

-- A refresh by hand fills a level in one transaction, however many buckets it has.
SELECT append('c', 2, 1, 1, 400);
CALL timecrypt.refresh_rollups(id('c'));
SELECT format('%I.%I', materialization_hypertable_schema, materialization_hypertable_name) AS filled
FROM timescaledb_information.continuous_aggregates WHERE view_name = 'rollup_1' \gset
SELECT count(*) > 10, count(DISTINCT xmin::text) FROM :filled WHERE stream = stream(2);

-- Rebuilding leaves one policy for each level, and dropping none.
SELECT timecrypt.add_columns(id('c'), '{more}', '{t}');
SELECT count(*) FROM policies;
SELECT timecrypt.drop_table(id('c'));
SELECT count(*) FROM policies;

-- An owner that cannot log in gets no policies.
RESET ROLE;
GRANT SELECT ON policies TO PUBLIC;
SET ROLE regress_other;
SELECT create_table('c');
SELECT count(*) FROM policies;
SELECT timecrypt.drop_table(id('c'));
