-- A line for each object of the extensions and of the encrypted tables, without OIDs.
WITH schemas AS (SELECT * FROM pg_namespace WHERE nspname ~ '^(timecrypt$|tc_)'),
extensions AS (SELECT * FROM pg_extension WHERE extname IN ('pg_timecrypt', 'timecrypt_fdw')),
members AS (SELECT classid, objid FROM pg_depend JOIN extensions e ON refobjid = e.oid
            WHERE refclassid = 'pg_extension'::regclass AND deptype = 'e'),
relations AS (
    SELECT * FROM pg_class
    WHERE relnamespace IN (SELECT oid FROM schemas) OR ('pg_class'::regclass, oid) IN (TABLE members)
       OR relkind = 'r' AND relname LIKE '\_materialized\_hypertable\_%'),
types AS (SELECT * FROM pg_type WHERE typnamespace IN (SELECT oid FROM schemas) OR ('pg_type'::regclass, oid) IN (TABLE members)),
objects (class, id, part, owner, acl, definition) AS (
    SELECT 'pg_extension'::regclass, oid, 0, extowner, NULL::aclitem[], jsonb_build_array(extversion, extrelocatable, ARRAY(
        SELECT relation::regclass || ' ' || condition FROM unnest(extconfig, extcondition) AS dumped(relation, condition) ORDER BY 1))
    FROM extensions
    UNION ALL SELECT classid, objid, 0, NULL, NULL, '"is a member of the extension"' FROM members
    UNION ALL SELECT 'pg_namespace', oid, 0, nspowner, nspacl, NULL FROM schemas
    UNION ALL SELECT 'pg_default_acl', oid, 0, NULL, defaclacl, NULL FROM pg_default_acl
    UNION ALL SELECT 'pg_proc', oid, 0, proowner, coalesce(proacl, acldefault('f', proowner)),
        CASE prokind WHEN 'a' THEN jsonb_build_array(proparallel, pg_get_function_arguments(oid), aggtranstype::regtype,
                                                     aggmtranstype::regtype, aggsortop::regoperator,
                                                     to_jsonb(a) - '{aggtranstype,aggmtranstype,aggsortop}'::text[])
                     ELSE to_jsonb(pg_get_functiondef(oid)) END
    FROM pg_proc LEFT JOIN pg_aggregate a ON aggfnoid = oid
    WHERE pronamespace IN (SELECT oid FROM schemas) OR ('pg_proc'::regclass, oid) IN (TABLE members)
    UNION ALL SELECT 'pg_type', oid, 0, typowner, coalesce(typacl, acldefault('T', typowner)),
        jsonb_build_array(format_type(typbasetype, typtypmod), typcollation::regcollation,
                          ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder),
                          to_jsonb(t) - '{oid,typnamespace,typowner,typrelid,typelem,typarray,typbasetype,typcollation,typdefaultbin,typacl}'::text[])
    FROM types t
    UNION ALL SELECT 'pg_cast', oid, 0, NULL, NULL, jsonb_build_array(castfunc::regprocedure, castcontext, castmethod)
    FROM pg_cast WHERE ('pg_cast'::regclass, oid) IN (TABLE members)
    UNION ALL SELECT 'pg_operator', oid, 0, oprowner, NULL,
        jsonb_build_array(oprcode::regprocedure, oprcom::regoperator, oprnegate::regoperator, oprrest, oprjoin, oprcanmerge, oprcanhash)
    FROM pg_operator WHERE ('pg_operator'::regclass, oid) IN (TABLE members)
    UNION ALL SELECT 'pg_amop', oid, 0, NULL, NULL, NULL FROM pg_amop WHERE amoplefttype IN (SELECT oid FROM types)
    UNION ALL SELECT 'pg_amproc', oid, 0, NULL, NULL, NULL FROM pg_amproc WHERE amproclefttype IN (SELECT oid FROM types)
    UNION ALL SELECT 'pg_class', oid, 0, relowner, coalesce(relacl, acldefault('r', relowner)),
        jsonb_build_array(relpersistence, relrowsecurity, relforcerowsecurity, relreplident,
                          ARRAY(SELECT unnest(reloptions) ORDER BY 1), pg_get_viewdef(oid),
                          ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = r.oid ORDER BY 1),
                          (SELECT to_jsonb(s) - 'seqrelid' FROM pg_sequence s WHERE seqrelid = r.oid))
    FROM relations r
    UNION ALL SELECT 'pg_class', attrelid, attnum, NULL, attacl,
        -- Fields come before or after a column that an upgrade adds, so nothing goes by the order in "digests".
        jsonb_build_array(CASE WHEN relname <> 'digests' THEN rank() OVER (PARTITION BY attrelid ORDER BY attnum) END,
                          format_type(atttypid, atttypmod), attnotnull,
                          attstorage, attcompression, attidentity, attgenerated, attcollation::regcollation,
                          -- PostgreSQL stamps the columns of a composite type with a number of its own.
                          ARRAY(SELECT option FROM unnest(attoptions) AS option WHERE option !~ '^pg_attver='),
                          (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE (adrelid, adnum) = (attrelid, attnum)))
    FROM pg_attribute JOIN relations r ON r.oid = attrelid WHERE relkind <> 'i' AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT 'pg_constraint', oid, 0, NULL, NULL, to_jsonb(pg_get_constraintdef(oid))
    FROM pg_constraint WHERE conrelid IN (SELECT oid FROM relations) OR contypid IN (SELECT oid FROM types)
    UNION ALL SELECT 'pg_trigger', oid, 0, NULL, NULL, jsonb_build_array(tgenabled, pg_get_triggerdef(oid))
    FROM pg_trigger WHERE tgrelid IN (SELECT oid FROM relations) AND NOT tgisinternal
    UNION ALL SELECT 'pg_rewrite', oid, 0, NULL, NULL, to_jsonb(pg_get_ruledef(oid))
    FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM relations) AND rulename <> '_RETURN'
    UNION ALL SELECT 'pg_policy', oid, 0, NULL, NULL,
        jsonb_build_array(polcmd, polpermissive, polroles::regrole[], pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
    FROM pg_policy WHERE polrelid IN (SELECT oid FROM relations)
    UNION ALL SELECT 'pg_event_trigger', oid, 0, evtowner, NULL, jsonb_build_array(evtevent, evtfoid::regproc, evtenabled, evttags)
    FROM pg_event_trigger WHERE ('pg_event_trigger'::regclass, oid) IN (TABLE members)
    UNION ALL SELECT 'pg_foreign_data_wrapper', oid, 0, fdwowner, fdwacl, jsonb_build_array(fdwhandler::regproc, fdwvalidator::regproc, fdwoptions)
    FROM pg_foreign_data_wrapper
    UNION ALL SELECT 'pg_class', format('%I.%I', hypertable_schema, hypertable_name)::regclass, 0, NULL, NULL, to_jsonb(d)
    FROM timescaledb_information.dimensions d
    UNION ALL SELECT 'pg_class', format('%I.%I', view_schema, view_name)::regclass, 0, NULL, NULL, to_jsonb(c)
    FROM timescaledb_information.continuous_aggregates c
    UNION ALL SELECT 'pg_class', format('%I.%I', hypertable_schema, hypertable_name)::regclass, 0, NULL, NULL,
        jsonb_build_array(proc_name, owner, schedule_interval, config - 'mat_hypertable_id')
    FROM timescaledb_information.jobs WHERE hypertable_name IS NOT NULL
)
-- Rollups that were rebuilt have other numbers.
SELECT regexp_replace(concat_ws(' ', pg_describe_object(class, id, part), definition, 'owner', owner::regrole,
                                'privileges', ARRAY(SELECT unnest(acl)::text ORDER BY 1), 'comment', description),
                      '_hypertable_\d+', '_hypertable', 'g')
FROM objects LEFT JOIN pg_description ON (classoid, objoid, objsubid) = (class, id, part)
