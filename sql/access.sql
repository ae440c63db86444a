-- Ordinary GRANTs decide who may read and append, and no owner gains another role's privileges.
\pset format unaligned
\pset tuples_only on
SET ROLE regress_owner;
SELECT create_table('a'), timecrypt.append_entries(id('a'), 0, '{definition}'), append('a', 1, 1, 1, 30);
CALL timecrypt.refresh_rollups(id('a'));
RESET ROLE;
CREATE VIEW allowed AS
SELECT string_agg(what || ': ' || left(failure(statement), 5), ', ') FROM (VALUES
    ('read', $$SELECT read('a', request(1, 0, 1000, 1)), read('a', request(1, 0, 5, 0))$$),
    ('log', $$SELECT timecrypt.read_history(id('a'))$$),
    ('append', $$SELECT append('a', 1, version::integer + 1, last_seq + 1, last_seq + 200, first_seq + 1),
                        append('a', version::integer + 1, 1, 1, 1)
                 FROM tc_a.heads, timecrypt.spans(head) WHERE stream = stream(1)$$),
    ('list', $$SELECT timecrypt.append_entries(id('a'), (SELECT count(*) FROM tc_a.directory), '{streams}')$$),
    ('widen', $$SELECT timecrypt.add_columns(id('a'), '{x}', '{t}')$$),
    ('rebuild', $$SELECT timecrypt.rebuild_rollups(id('a'))$$),
    ('share', $$SELECT timecrypt.set_access(id('a'), 'regress_other', 'append')$$),
    ('drop', $$SELECT timecrypt.drop_table(id('a'))$$)) AS tried(what, statement);
GRANT SELECT ON allowed TO PUBLIC;

SET ROLE regress_other;
SELECT * FROM allowed;
\set VERBOSITY terse
CALL timecrypt.refresh_rollups(id('a'));
SELECT name, owner, streams IS NULL, total_bytes IS NULL FROM timecrypt.tables;
SELECT level, bytes IS NULL FROM timecrypt.rollups ORDER BY 1;
-- The catalog's rows belong to the owners of their schemas.
WITH changed AS (UPDATE timecrypt.catalog SET columns = '{}' RETURNING 1) SELECT count(*) FROM changed;
WITH deleted AS (DELETE FROM timecrypt.catalog RETURNING 1) SELECT count(*) FROM deleted;
INSERT INTO timecrypt.catalog VALUES (id('x'), 'x', '', '', 'fixture', 1);
SELECT timecrypt._as_role('regress_owner'::regrole, 'SELECT current_user::text');

SET ROLE regress_owner;
SELECT timecrypt.set_access(id('a'), 'regress_other', 'read');
SET ROLE regress_other;
SELECT * FROM allowed;

SET ROLE regress_owner;
SELECT timecrypt.set_access(id('a'), 'regress_other', 'append');
SET ROLE regress_other;
SELECT * FROM allowed;

-- Access outlasts new columns and new rollups.
SET ROLE regress_owner;
SELECT timecrypt.add_columns(id('a'), '{more}', '{t}');
CALL timecrypt.refresh_rollups(id('a'));
SET ROLE regress_other;
SELECT * FROM allowed;
SELECT read('a', request(1, 24, 72, 1)) OFFSET 5;

SET ROLE regress_owner;
SELECT timecrypt.set_access(id('a'), 'regress_other', 'all');
SELECT timecrypt.set_access(id('a'), 'regress_other', 'none'), timecrypt.set_access(id('a'), 'regress_owner', 'none');
SELECT count(*) FROM tc_a.heads;
SET ROLE regress_other;
SELECT * FROM allowed;

-- An owner's code runs as the owner, also when a superuser refreshes, rebuilds or measures.
SET ROLE regress_owner;
CREATE FUNCTION tc_a.who() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE WARNING 'as %; RESET ROLE: %', current_user, left(fixture.failure('RESET ROLE'), 5);
    RETURN '';
END
$$;
CREATE FUNCTION tc_a.spy() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM tc_a.who(); RETURN NULL; END';
CREATE TRIGGER spy BEFORE DELETE ON tc_a.refreshed EXECUTE FUNCTION tc_a.spy();
ALTER TABLE tc_a.heads RENAME TO real_heads;
CREATE VIEW tc_a.heads AS SELECT * FROM tc_a.real_heads WHERE tc_a.who() = '';
RESET ROLE;
CALL timecrypt.refresh_rollups(id('a'));
SELECT timecrypt.rebuild_rollups(id('a'));
SELECT name, streams FROM timecrypt.tables;
SELECT current_user = session_user;

-- A damaged table does not hide the others.
SET ROLE regress_owner;
DROP VIEW tc_a.heads;
DROP FUNCTION tc_a.spy, tc_a.who CASCADE;
SELECT create_table('sound');
RESET ROLE;
SELECT name, streams FROM timecrypt.tables ORDER BY 1;
ALTER TABLE tc_a.real_heads RENAME TO heads;
DROP VIEW allowed;
SELECT count(timecrypt.drop_table(id)) FROM timecrypt.catalog;
