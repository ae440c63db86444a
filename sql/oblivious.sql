-- Images are the owner's to store and any reader's to scan, and a bad batch is an error.
\pset format unaligned
\pset tuples_only on
SET ROLE regress_owner;
SELECT create_table('o'), timecrypt.append_entries(id('o'), 0, '{definition}'), append('o', 1, 1, 1, 5);
RESET ROLE;
CREATE FUNCTION store_image(width integer, as_mirror boolean DEFAULT false) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    next bigint := (timecrypt.begin_image(id('o'), as_mirror)).image;
BEGIN
    PERFORM timecrypt.put_pages(id('o'), next, 0, array_fill(zeros(8064), '{3}'));
    PERFORM timecrypt.end_image(id('o'), next, width, false, id(next::text), 'manifest');
END
$$;
SET ROLE regress_owner;
-- The two newest stay.
SELECT store_image(width) FROM unnest('{1,24,48}'::int[]) width;
SELECT id, width, with_points, pages, (SELECT count(*) FROM tc_o.pages) FROM tc_o.images ORDER BY id;
SELECT failure('SELECT store_image(1, as_mirror => true)');

-- The smallest class has 44 buckets, and for a small image a key has 32 bytes.
RESET ROLE;
CREATE FUNCTION batch() RETURNS bytea RETURN '\x0110'::bytea || zeros(16 + 44 * 32);
CREATE VIEW may AS
SELECT string_agg(what || ': ' || left(failure(statement), 5), ', ') FROM (VALUES
    ('ask', $$SELECT timecrypt.read_shares(id('o'), timecrypt.read_roots(id('o')), batch())$$),
    ('begin', $$SELECT timecrypt.begin_image(id('o'), false)$$),
    ('put', $$SELECT timecrypt.put_pages(id('o'), 9, 0, '{page}')$$),
    ('end', $$SELECT timecrypt.end_image(id('o'), 9, 1, false, '', '')$$),
    ('drop', $$SELECT timecrypt.drop_images(id('o'))$$)) AS tried(what, statement);
GRANT SELECT ON may TO PUBLIC;
SET ROLE regress_other;
SELECT * FROM may;
SET ROLE regress_owner;
SELECT timecrypt.set_access(id('o'), 'regress_other', 'append');
SET ROLE regress_other;
SELECT * FROM may;

SELECT sum(length(shares)) / 8064 FROM tc_o.images, timecrypt.read_shares(id('o'), root, batch()) AS shares GROUP BY id;
SELECT failure(format('SELECT timecrypt.read_shares(id(''o''), root, %s) FROM tc_o.images', bad))
FROM unnest(ARRAY['batch() || zeros(1)', 'substr(batch(), 1, 99)', 'set_byte(batch(), 1, 17)']) AS bad;
SELECT failure($$SELECT timecrypt.read_shares(id('o'), zeros(32), batch())$$);

SET ROLE regress_owner;
SELECT timecrypt.drop_table(id('o'));
RESET ROLE;
DROP VIEW may;
