-- Quantiles and statistics over time, under the names that TimescaleDB's Toolkit has for them.

CREATE TYPE timecrypt.bounds AS (count_low bigint, count_high bigint, sum_low float8, sum_high float8);
COMMENT ON TYPE timecrypt.bounds IS 'true bounds of the number and the sum of some values';

CREATE FUNCTION timecrypt._sketch_step(internal, float8) RETURNS internal
    AS 'MODULE_PATHNAME', 'sketch_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._weight_step(internal, text, timestamptz, float8) RETURNS internal
    AS 'MODULE_PATHNAME', 'weight_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._counter_step(internal, timestamptz, float8) RETURNS internal
    AS 'MODULE_PATHNAME', 'counter_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._word_step(internal, timestamptz, text) RETURNS internal
    AS 'MODULE_PATHNAME', 'word_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._number_step(internal, timestamptz, bigint) RETURNS internal
    AS 'MODULE_PATHNAME', 'number_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._join_courses(text[]) RETURNS text
    AS 'MODULE_PATHNAME', 'join_courses_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._of_sketch(text, text, float8) RETURNS float8[]
    AS 'MODULE_PATHNAME', 'of_sketch_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._of_course(text, text) RETURNS float8
    AS 'MODULE_PATHNAME', 'of_course_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._end_of_course(text, boolean) RETURNS timestamptz
    AS 'MODULE_PATHNAME', 'end_of_course_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

-- They go in the extension's schema, where queries look for Toolkit's, unless that has them already.
DO $do$
DECLARE
    home regnamespace := (SELECT extnamespace FROM pg_catalog.pg_extension WHERE extname OPERATOR(pg_catalog.=) 'timecrypt_fdw');
    item record;
BEGIN
    SET LOCAL search_path = pg_catalog, pg_temp;
    IF to_regtype(home || '.uddsketch') IS NOT NULL THEN
        RETURN;
    END IF;
    FOR item IN SELECT unnest('{uddsketch,timeweightsummary,countersummary,stateagg}'::text[]) AS type LOOP
        EXECUTE format($$
            CREATE TYPE %1$s.%2$s;
            CREATE FUNCTION timecrypt._%2$s_in(cstring) RETURNS %1$s.%2$s AS 'textin' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
            CREATE FUNCTION timecrypt._%2$s_out(%1$s.%2$s) RETURNS cstring AS 'textout' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
            CREATE FUNCTION timecrypt._%2$s_recv(internal) RETURNS %1$s.%2$s AS 'textrecv' LANGUAGE internal STABLE STRICT PARALLEL SAFE;
            CREATE FUNCTION timecrypt._%2$s_send(%1$s.%2$s) RETURNS bytea AS 'textsend' LANGUAGE internal STABLE STRICT PARALLEL SAFE;
            CREATE TYPE %1$s.%2$s (input = timecrypt._%2$s_in, output = timecrypt._%2$s_out, receive = timecrypt._%2$s_recv,
                                   send = timecrypt._%2$s_send, like = text);
            CREATE FUNCTION timecrypt._%2$s_final(internal) RETURNS %1$s.%2$s
                AS 'MODULE_PATHNAME', 'summary_final_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE$$, home, item.type);
    END LOOP;
    FOR item IN SELECT * FROM (VALUES
        ('percentile_agg(value float8)', 'sketch', 'uddsketch'),
        ('time_weight(method text, ts timestamptz, value float8)', 'weight', 'timeweightsummary'),
        ('counter_agg(ts timestamptz, value float8)', 'counter', 'countersummary'),
        ('state_agg(ts timestamptz, value text)', 'word', 'stateagg'),
        ('state_agg(ts timestamptz, value bigint)', 'number', 'stateagg')) AS aggregates(call, step, type) LOOP
        EXECUTE format('CREATE AGGREGATE %s.%s (sfunc = timecrypt._%s_step, stype = internal, finalfunc = timecrypt._%s_final, parallel = safe)',
                       home, item.call, item.step, item.type);
    END LOOP;
    EXECUTE format($$
        CREATE FUNCTION timecrypt._add_sketches(%1$s.uddsketch, %1$s.uddsketch) RETURNS %1$s.uddsketch
            AS 'MODULE_PATHNAME', 'add_sketches_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
        CREATE AGGREGATE %1$s.rollup(sketch %1$s.uddsketch) (sfunc = timecrypt._add_sketches, stype = %1$s.uddsketch, parallel = safe)$$, home);

    FOR item IN SELECT * FROM (VALUES
        ('timecrypt.approx_quantile(sketch @.uddsketch, fraction float8)', 'timecrypt.quantile',
         $$(SELECT ROW(q[1], q[2], q[3])::timecrypt.quantile FROM timecrypt._of_sketch(sketch::text, 'approx_quantile', fraction) AS q)$$),
        ('timecrypt.above(sketch @.uddsketch, threshold float8)', 'timecrypt.bounds',
         $$(SELECT ROW(b[1], b[2], b[3], b[4])::timecrypt.bounds FROM timecrypt._of_sketch(sketch::text, 'above', threshold) AS b)$$),
        ('timecrypt.below(sketch @.uddsketch, threshold float8)', 'timecrypt.bounds',
         $$(SELECT ROW(b[1], b[2], b[3], b[4])::timecrypt.bounds FROM timecrypt._of_sketch(sketch::text, 'below', threshold) AS b)$$),
        ('@.approx_percentile(percentile float8, sketch @.uddsketch)', 'float8', $$(timecrypt._of_sketch(sketch::text, 'approx_quantile', percentile))[1]$$),
        ('@.approx_percentile_array(percentiles float8[], sketch @.uddsketch)', 'float8[]',
         'ARRAY(SELECT @.approx_percentile(p, sketch) FROM unnest(percentiles) WITH ORDINALITY AS u(p, n) ORDER BY n)'),
        ('@.num_vals(sketch @.uddsketch)', 'float8', $$(timecrypt._of_sketch(sketch::text, 'num_vals', 0))[1]$$),
        ('@.mean(sketch @.uddsketch)', 'float8', $$(timecrypt._of_sketch(sketch::text, 'mean', 0))[1]$$),
        ('@.error(sketch @.uddsketch)', 'float8', $$(timecrypt._of_sketch(sketch::text, 'error', 0))[1]$$),
        ('@.approx_percentile_rank(value float8, sketch @.uddsketch)', 'float8',
         '(SELECT 0.5 + (b.count_low + b.count_high - a.count_low - a.count_high) / 4.0 / @.num_vals(sketch)
           FROM timecrypt.below(sketch, value) AS b, timecrypt.above(sketch, value) AS a)'),
        ('@.average(tws @.timeweightsummary)', 'float8', $$timecrypt._of_course(tws::text, 'average')$$),
        ($$@.integral(tws @.timeweightsummary, unit text DEFAULT 'second')$$, 'float8',
         $$timecrypt._of_course(tws::text, 'integral') / date_part('epoch', ('1 ' || unit)::interval)$$),
        ('@.delta(summary @.countersummary)', 'float8', $$timecrypt._of_course(summary::text, 'delta')$$),
        ('@.rate(summary @.countersummary)', 'float8', $$timecrypt._of_course(summary::text, 'rate')$$),
        ('@.time_delta(summary @.countersummary)', 'float8', $$timecrypt._of_course(summary::text, 'time_delta')$$),
        ('@.num_resets(summary @.countersummary)', 'bigint', $$timecrypt._of_course(summary::text, 'num_resets')$$),
        ('@.duration_in(agg @.stateagg, state text)', 'interval',
         $$justify_hours(coalesce(agg::text::jsonb ->> state, '0')::float8 * interval '1 microsecond')$$),
        ('@.duration_in(agg @.stateagg, state bigint)', 'interval', '@.duration_in(agg, state::text)')) AS own(call, result, body)
    UNION ALL SELECT replace(call, '#', type), replace(result, '#', type), replace(body, '#', type)
    FROM unnest('{timeweightsummary,countersummary}'::text[]) AS type, (VALUES
        ('@.first_val(summary @.#)', 'float8', $$timecrypt._of_course(summary::text, 'first_val')$$),
        ('@.last_val(summary @.#)', 'float8', $$timecrypt._of_course(summary::text, 'last_val')$$),
        ('@.first_time(summary @.#)', 'timestamptz', 'timecrypt._end_of_course(summary::text, false)'),
        ('@.last_time(summary @.#)', 'timestamptz', 'timecrypt._end_of_course(summary::text, true)'),
        ('timecrypt._join(summaries @.#[])', '@.#', 'timecrypt._join_courses(summaries::text[])::@.#')) AS shared(call, result, body) LOOP
        EXECUTE replace(format('CREATE FUNCTION %s RETURNS %s LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE RETURN %s', item.call, item.result, item.body),
                        '@', home::text);
    END LOOP;
    FOR item IN SELECT unnest('{timeweightsummary,countersummary}'::text[]) AS type LOOP
        EXECUTE format('CREATE AGGREGATE %1$s.rollup(summary %1$s.%2$s) (sfunc = array_append, stype = %1$s.%2$s[], finalfunc = timecrypt._join, parallel = safe)',
                       home, item.type);
    END LOOP;
END
$do$;
