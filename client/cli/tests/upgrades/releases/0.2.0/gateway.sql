CREATE SERVER store FOREIGN DATA WRAPPER timecrypt_fdw OPTIONS (host 'store.invalid', hostaddr '@ADDRESS@', port '9432', dbname 'metrics', sslmode 'disable', connect_timeout '60');
GRANT USAGE ON FOREIGN SERVER store TO owner;
CREATE USER MAPPING FOR owner SERVER store OPTIONS (identity '@CLIENTS@/gateway', passphrase_file '@CLIENTS@/passphrase', "user" 'owner', password 'test');
CREATE SCHEMA encrypted AUTHORIZATION owner;
INSERT INTO timecrypt.encrypted_schemas (schema, server) OVERRIDING SYSTEM VALUE VALUES
('encrypted', 'store');
SET ROLE owner; SET check_function_bodies = off; SET default_table_access_method = timecrypt;
CREATE TABLE encrypted.aged (
    "time" timestamp with time zone NOT NULL,
    patient text,
    bpm double precision,
    steps integer
) USING timecrypt;
SECURITY LABEL FOR timecrypt ON TABLE encrypted.aged IS '{"tags": "patient", "time": "time", "server": "store", "gateway": "6b37992b60c5a47a-148039-4487", "revision": "1798805811022262", "table_name": "aged"}';
CREATE TABLE encrypted.clinic (
    "time" timestamp with time zone NOT NULL,
    patient text,
    bpm double precision,
    steps integer
) USING timecrypt;
SECURITY LABEL FOR timecrypt ON TABLE encrypted.clinic IS '{"tags": "patient", "time": "time", "server": "store", "gateway": "6b37992b60c5a47a-148039-4487", "revision": "1798805811026524", "table_name": "clinic"}';
CREATE TABLE encrypted.heart (
    "time" timestamp with time zone NOT NULL,
    patient text,
    bpm double precision,
    steps integer
) USING timecrypt;
SECURITY LABEL FOR timecrypt ON TABLE encrypted.heart IS '{"tags": "patient", "time": "time", "server": "store", "gateway": "6b37992b60c5a47a-148039-4487", "revision": "1798805811031482", "table_name": "heart"}';
CREATE TABLE encrypted.kinds (
    "time" timestamp with time zone NOT NULL,
    site text,
    rack integer,
    live boolean,
    f8 double precision,
    wild double precision,
    f4 real,
    i2 smallint,
    i4 integer,
    i8 bigint,
    exact numeric,
    flag boolean,
    note text,
    doc jsonb,
    added double precision
) USING timecrypt;
SECURITY LABEL FOR timecrypt ON TABLE encrypted.kinds IS '{"tags": "site,rack,live", "time": "time", "server": "store", "gateway": "6b37992b60c5a47a-148039-4487", "revision": "1798805811034767", "table_name": "kinds"}';
CREATE TABLE encrypted.ledger (
    "time" timestamp with time zone NOT NULL,
    cents bigint
) USING timecrypt;
SECURITY LABEL FOR timecrypt ON TABLE encrypted.ledger IS '{"tags": "", "time": "time", "server": "store", "gateway": "6b37992b60c5a47a-148039-4487", "revision": "1798805811037500", "table_name": "ledger"}';
CREATE TABLE encrypted.ecg (
    at timestamp without time zone NOT NULL,
    device integer,
    volts real,
    id uuid,
    peer inet,
    day date,
    label character varying(9)
) USING timecrypt;
SECURITY LABEL FOR timecrypt ON TABLE encrypted.ecg IS '{"tags": "device", "time": "at", "epoch": "1d", "origin": "created", "server": "store", "window": "10s", "gateway": "6b37992b60c5a47a-148039-4487", "revision": "1798805811053460", "retention": "points 1000y", "statistics": "trend(volts)", "table_name": "cardiogram", "chunk_bytes": "48"}';
CREATE TABLE encrypted.leads (
    taken timestamp without time zone,
    label character varying(9)
) USING timecrypt;
SECURITY LABEL FOR timecrypt ON TABLE encrypted.leads IS '{"server": "store", "gateway": "6b37992b60c5a47a-148039-4487", "partial": "true", "table_name": "cardiogram", "column:taken": "at"}';
CREATE TABLE encrypted.dose (
    "time" timestamp with time zone NOT NULL,
    bed text NOT NULL,
    milligrams integer,
    UNIQUE (bed, "time")
) USING timecrypt;
SECURITY LABEL FOR timecrypt ON TABLE encrypted.dose IS '{"time": "time", "origin": "created", "server": "store", "gateway": "6b37992b60c5a47a-148039-4487", "revision": "1798805811725598", "table_name": "dose"}';
CREATE VIEW encrypted.daily AS
 SELECT date_trunc('day'::text, heart."time") AS day,
    heart.patient,
    max(heart.bpm) AS max,
    sum(heart.steps) AS sum
   FROM encrypted.heart
  GROUP BY (date_trunc('day'::text, heart."time")), heart.patient;
