-- Prints what a gateway keeps: no rows, but objects and their options.

CREATE FUNCTION pg_temp.options(options text[]) RETURNS text LANGUAGE sql AS $$
    SELECT ' OPTIONS (' || string_agg(format('%I %L', option_name, option_value), ', ') || ')' FROM pg_options_to_table(options)
$$;

SELECT format(E'CREATE SERVER %I FOREIGN DATA WRAPPER timecrypt_fdw%s;\nGRANT USAGE ON FOREIGN SERVER %1$I TO owner;',
              srvname, pg_temp.options(srvoptions))
FROM pg_foreign_server;
SELECT format('CREATE USER MAPPING FOR %I SERVER %I%s;', usename, srvname, pg_temp.options(umoptions)) FROM pg_user_mappings;
SELECT format('CREATE SCHEMA %I AUTHORIZATION owner;', schema) FROM timecrypt.encrypted_schemas;
SELECT pg_temp.inserts('timecrypt.encrypted_schemas');
SELECT 'SET ROLE owner; SET check_function_bodies = off; SET default_table_access_method = timecrypt;';

SELECT format(E'CREATE TABLE %s (\n    %s\n) USING timecrypt;\nSECURITY LABEL FOR timecrypt ON TABLE %1$s IS %3$L;',
              id::regclass, concat_ws(E',\n    ', columns, constraints), options)
FROM timecrypt._tables, LATERAL (
    SELECT string_agg(format('%I %s%s', attname, format_type(atttypid, atttypmod), CASE WHEN attnotnull THEN ' NOT NULL' END),
                      E',\n    ' ORDER BY attnum) AS columns
    FROM pg_attribute WHERE attrelid = id AND attnum > 0 AND NOT attisdropped) AS a, LATERAL (
    SELECT string_agg(pg_get_constraintdef(oid), E',\n    ') AS constraints FROM pg_constraint WHERE conrelid = id AND contype <> 'n') AS c
ORDER BY id;
SELECT format(E'CREATE VIEW %I.%I AS\n%s', schemaname, viewname, definition) FROM pg_views WHERE schemaname = 'encrypted';
