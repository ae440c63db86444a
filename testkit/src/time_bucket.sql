-- For the plaintext tables of tests on a server without TimescaleDB: its buckets, in PostgreSQL's own arithmetic.

CREATE FUNCTION public.time_bucket(width interval, at timestamptz, origin timestamptz) RETURNS timestamptz
RETURN date_bin(width, at, origin - width * ceil(greatest(extract(epoch FROM origin - at), 0) / extract(epoch FROM width))::float8);

CREATE FUNCTION public.time_bucket(width interval, at timestamptz, zone text DEFAULT 'UTC') RETURNS timestamptz
BEGIN ATOMIC
    SELECT CASE months WHEN 0 THEN public.time_bucket(width, local AT TIME ZONE 'UTC', timestamptz '2000-01-03Z') AT TIME ZONE 'UTC'
           ELSE timestamp '2000-01-01' + make_interval(months => (floor(
               ((extract(year FROM local) - 2000) * 12 + extract(month FROM local) - 1) / months) * months)::integer) END AT TIME ZONE zone
    FROM (SELECT at AT TIME ZONE zone, extract(year FROM width) * 12 + extract(month FROM width)) AS given(local, months);
END;
