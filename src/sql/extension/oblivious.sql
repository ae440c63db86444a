-- Oblivious queries: images of a table, and shares of their pages.
--
-- The owner packs an image, and a mirror copies it to the second store. Either calls begin_image,
-- put_pages any number of times and end_image, in one transaction.

-- Gives the number of the next image, and the newest one's root and scope.
CREATE FUNCTION timecrypt.begin_image(table_id bytea, as_mirror boolean)
RETURNS TABLE (image bigint, root bytea, width integer, with_points boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._own_table(table_id);
    is_written boolean;
BEGIN
    EXECUTE format('SELECT EXISTS (SELECT FROM %I.batches)', t.schema_name) INTO is_written;
    IF as_mirror AND is_written THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format('encrypted table "%s" is not a mirror', t.name),
            DETAIL = 'It has been written to in this store, and a mirror would replace its images.';
    END IF;
    RETURN QUERY EXECUTE format('SELECT coalesce(id, 0) + 1, root, width, with_points FROM (SELECT) AS one
                                 LEFT JOIN (SELECT * FROM %I.images ORDER BY id DESC LIMIT 1) AS newest ON true', t.schema_name);
END
$$;
COMMENT ON FUNCTION timecrypt.begin_image IS 'waits for others who store an image of a table, and describes its newest';

CREATE FUNCTION timecrypt.put_pages(table_id bytea, image bigint, first_number integer, pages bytea[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('INSERT INTO %I.pages SELECT $1, $2 + n - 1, page FROM unnest($3) WITH ORDINALITY AS new(page, n)',
                   (timecrypt._table(table_id)).schema_name)
    USING image, first_number, pages;
END
$$;
COMMENT ON FUNCTION timecrypt.put_pages IS 'stores some pages of an image';

-- The image before stays, so that readers go on while the second store catches up.
CREATE FUNCTION timecrypt.end_image(table_id bytea, image bigint, width integer, with_points boolean, root bytea,
                                    manifest bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('WITH dropped AS (DELETE FROM %1$I.images WHERE id < $1 - 1),
                         freed AS (DELETE FROM %1$I.pages WHERE image < $1 - 1)
                    INSERT INTO %1$I.images SELECT $1, now(), $2, $3, count(*), $4, $5 FROM %1$I.pages WHERE image = $1',
                   (timecrypt._table(table_id)).schema_name)
    USING image, width, with_points, root, manifest;
END
$$;
COMMENT ON FUNCTION timecrypt.end_image IS 'makes the stored pages a table''s newest image';

CREATE FUNCTION timecrypt.drop_images(table_id bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('TRUNCATE %1$I.images, %1$I.pages', (timecrypt._own_table(table_id)).schema_name);
END
$$;
COMMENT ON FUNCTION timecrypt.drop_images IS 'deletes the images of a table';

CREATE FUNCTION timecrypt.read_roots(table_id bytea) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY EXECUTE format('SELECT root FROM %I.images ORDER BY id DESC', (timecrypt._table(table_id)).schema_name);
END
$$;
COMMENT ON FUNCTION timecrypt.read_roots IS 'the hashes of a table''s images, newest first';

CREATE FUNCTION timecrypt._image(t timecrypt.catalog, root bytea, OUT id bigint)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('SELECT id FROM %I.images WHERE root = $1', t.schema_name) INTO id USING root;
    IF id IS NULL THEN
        RAISE serialization_failure USING MESSAGE = format('an image of "%s" has been replaced', t.name), HINT = 'Read again.';
    END IF;
END
$$;

CREATE FUNCTION timecrypt.read_manifest(table_id bytea, root bytea) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
BEGIN
    RETURN QUERY EXECUTE format('SELECT manifest FROM %I.images WHERE id = $1', t.schema_name)
    USING timecrypt._image(t, root);
END
$$;
COMMENT ON FUNCTION timecrypt.read_manifest IS 'the heads of an image, and the list of its pages';

-- A large sequential scan would go through a small ring of buffers, and never keep the image in memory.
-- A bitmap of one row to a page costs more than it saves.
CREATE FUNCTION timecrypt.read_shares(table_id bytea, root bytea, batch bytea) RETURNS SETOF bytea
    AS 'MODULE_PATHNAME', 'read_shares_wrapper' LANGUAGE c STABLE STRICT
    SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off SET enable_bitmapscan = off;
COMMENT ON FUNCTION timecrypt.read_shares IS 'this store''s half of the pages that a batch of keys selects';

CREATE FUNCTION timecrypt.read_pages(table_id bytea, root bytea, numbers integer[]) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
BEGIN
    RETURN QUERY EXECUTE format('SELECT page FROM %I.pages WHERE image = $1 AND number = ANY ($2) ORDER BY number', t.schema_name)
    USING timecrypt._image(t, root), numbers;
END
$$;
COMMENT ON FUNCTION timecrypt.read_pages IS 'some pages of an image, openly';
