//! Views, writers, groups and cohorts. Answers are compared with those of the plaintext table `plain`.

use crate::user::{Run, User, assert_close};

/// Another identity with a role of its own, which trusts the owner.
struct Guest<'a> {
    owner: &'a User,
    user: timecrypt_testkit::User,
    key: String,
}

impl<'a> Guest<'a> {
    fn of(owner: &'a User) -> Self {
        let user = owner.store.add_user();
        let guest = Self { owner, key: user.client().home().public_key().to_string(), user };
        guest.run(&format!("trust {} --write heart", owner.run("whoami").ok())).ok();
        guest
    }

    fn pipe(&self, input: &str, line: &str) -> Run {
        let mut command = self.owner.command(line);
        Run::new(command.env("TIMECRYPT_HOME", self.user.home()).env("TIMECRYPT_STORE", &self.user.url), input)
    }

    fn run(&self, line: &str) -> Run {
        self.pipe("", line)
    }

    /// The arguments that give it keys and access.
    fn named(&self) -> String {
        format!("{} --role {}", self.key, self.user.role)
    }

    fn is_granted(&self, name: &str, terms: &str) {
        create(self.owner, name, terms).ok();
        self.owner.run(&format!("view grant {name} {}", self.named())).ok();
    }
}

fn create(owner: &User, name: &str, terms: &str) -> Run {
    owner.pipe(format!(r#"{{"name": "{name}", "table": "heart", {terms}}}"#), "view create -")
}

/// Four days of two patients.
fn owner() -> User {
    let owner = User::new();
    let rows = owner.sql(
        "CREATE TABLE plain AS SELECT '2025-03-01Z'::timestamptz + n * interval '20 min' AS time, 'p' || p AS patient,
             60 + (n * 37 + p) % 41 / 4.0::float8 AS bpm, n * p % 100 AS steps
         FROM generate_series(0, 287) n, generate_series(1, 2) p; TABLE plain",
    );
    owner.pipe(rows, "import heart - --tag patient --window 1h").ok();
    owner
}

fn utc(time: &str) -> String {
    format!(r#"to_char({time} AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"')"#)
}

#[test]
fn a_reader_gets_what_its_view_allows_by_default_and_no_more() {
    let owner = owner();
    let doctor = Guest::of(&owner);
    let terms = r#""where": {"patient": "p1"}, "fields": ["bpm"], "from": "2025-03-01T05:00:00Z", "to": "2025-03-04",
                   "resolution": "6h", "stats": ["avg"]"#;
    create(&owner, "doctor", terms).says(0, &["rounded inward to 2025-03-01T06:00:00Z", "also open count, sum"]);
    doctor.run("query heart").says(4, &[]);
    owner.run(&format!("view grant doctor {}", doctor.named())).says(0, &["of bpm per 6h"]);

    let daily = doctor.run("query heart --every 1d --by patient --format csv");
    let expected = owner.sql(&format!(
        "SELECT {}, patient, count(bpm), sum(bpm), avg(bpm) FROM plain
         WHERE patient = 'p1' AND time >= '2025-03-01 06:00Z' AND time < '2025-03-04Z' GROUP BY 1, 2 ORDER BY 1",
        utc("time_bucket('1 day', time)")
    ));
    assert_close(&daily.says(0, &["the range was clipped"]).out, &expected);
    assert!(doctor.run("query heart --plot").says(0, &["--every 6h"]).out.starts_with("bpm_avg"));
    assert_eq!(doctor.run("tables show heart --format csv").ok().lines().last(), Some("bpm,field,float8"));
    assert!(doctor.run("tables --format csv").ok().contains("heart,1h,1,1,1,timecrypt1"));
    for line in ["query heart --every 1h", "query heart --field steps", "query heart --stat max", "export heart"] {
        assert_eq!(doctor.run(line).says(4, &["allows count, sum, avg of bpm per 6h"]).out, "");
    }
    doctor.pipe("time,patient,bpm\n2025-03-09,p1,1", "import heart -").says(4, &["Nothing was imported"]);
    doctor.run("rekey heart").says(4, &[]);
    assert_eq!(doctor.run("maintain").says(0, &[]).err, "");

    let listed =
        "doctor,heart,patient=p1,1,bpm,2025-03-01T06:00:00Z,2025-03-04T00:00:00Z,6h,\"count,sum,avg\",1,patient";
    for run in [owner.run("view list --format csv"), doctor.run("view list --format csv")] {
        assert_eq!(run.ok().lines().nth(1), Some(listed));
    }
    owner.run(&format!("view revoke doctor {}", doctor.key)).says(0, &["may still hold", "timecrypt rekey heart"]);
    doctor.run("query heart").says(4, &["revoked"]);
    assert!(owner.run("view show doctor").ok().contains(&format!("revoked  {}", doctor.key)));
    if !timecrypt_testkit::is_stock() {
        let stored = "SELECT view_name, fields, resolution, revoked, reader FROM timecrypt.grants JOIN timecrypt.views ON name = view_name";
        assert_eq!(owner.sql(stored).lines().nth(1), Some(&*format!("doctor,{{bpm}},6h,t,{}", &doctor.key[..138])));
    }

    owner.run("rekey heart").says(0, &["rewrote 288 rows of 1 stream"]);
    let totals = owner.run("query heart --field bpm --stat count,sum --format csv").ok();
    assert_close(&totals, &owner.sql("SELECT count(bpm), sum(bpm) FROM plain"));
    owner.run("view drop doctor").says(0, &["may still hold"]);
    owner.run("view show doctor").says(1, &["no view \"doctor\""]);
}

#[test]
fn points_extremes_and_digests_are_read_as_granted() {
    let owner = owner();
    let [trainer, coach, auditor] = [(); 3].map(|()| Guest::of(&owner));
    trainer.is_granted(
        "workout",
        r#""fields": ["steps"], "by": "patient", "from": "2025-03-02T10:00:00Z", "to": "2025-03-02T12:00:00Z""#,
    );
    let time = utc("time").replace("SS", "SS.US");
    let expected = owner.sql(&format!(
        "SELECT {time}, patient, steps FROM plain
         WHERE patient = 'p2' AND time >= '2025-03-02 10:00Z' AND time < '2025-03-02 12:00Z' ORDER BY 1"
    ));
    assert_close(&trainer.run("export heart --where patient=p2").says(0, &["clipped"]).out, &expected);
    trainer.run("export heart --field bpm").says(4, &["does not have heart.bpm"]);

    coach
        .is_granted("peaks", r#""fields": ["bpm"], "resolution": "1d", "timezone": "Europe/Berlin", "stats": ["max"]"#);
    let expected = owner.sql("SELECT min(bpm), max(bpm) FROM plain WHERE time < '2025-03-04 23:00Z'");
    assert_close(&coach.run("query heart --format csv").ok(), &expected);
    let plot = coach.run("query heart --plot");
    assert!(plot.says(0, &["--every 1d --timezone Europe/Berlin"]).out.starts_with("bpm_max"));
    if timecrypt_testkit::is_stock() {
        return;
    }

    let sums = |field: &str| {
        owner.sql(&format!(
            "SELECT timecrypt.sum({field}) FROM tc_heart.digests WHERE stream IN \
        (SELECT stream FROM tc_heart.chunks)"
        ))
    };
    auditor.is_granted("sums", r#""fields": ["bpm"], "stats": ["sum"]"#);
    let opened = auditor.pipe(&sums("bpm"), "decrypt").ok();
    let statistics: Vec<_> = opened.lines().map(|line| line.split(',').take(4).collect::<Vec<_>>().join(",")).collect();
    assert_close(&statistics.join("\n"), &owner.sql("SELECT count(bpm), sum(bpm), avg(bpm), NULL FROM plain"));
    auditor.pipe(&sums("bpm"), "decrypt --stat stddev").says(4, &["no view allows the stddev"]);
    auditor.pipe(&sums("steps"), "decrypt").says(4, &[]);
}

#[test]
fn what_reveals_more_must_be_confirmed() {
    let owner = owner();
    let doctor = Guest::of(&owner);
    doctor.is_granted("early", r#""resolution": "1d", "to": "2025-03-02""#);
    create(&owner, "late", r#""resolution": "1d", "from": "2025-03-03""#).ok();
    let grant = format!("view grant late {}", doctor.key);
    owner.run(&grant).says(1, &["from 2025-03-02T00:00:00Z to 2025-03-03T00:00:00Z", "--confirm"]);
    assert!(!doctor.run("view list").ok().contains("late"));
    owner.run(&format!("{grant} --confirm")).says(0, &["no epoch border"]);

    let query = "query heart --field bpm --stat count,sum --from 2025-03-03 --to 2025-03-05 --format csv";
    let expected = |to: &str| {
        owner.sql(&format!("SELECT count(*), sum(bpm) FROM plain WHERE time >= '2025-03-03Z' AND time < '{to}Z'"))
    };
    assert_close(&doctor.run(query).says(0, &["not all closed"]).out, &expected("2025-03-04"));
    owner.run("seal heart --idle").says(0, &["sealed 2 buckets"]);
    let before = expected("2025-03-05");
    assert_close(&doctor.run(query).ok(), &before);

    owner.sql("INSERT INTO plain VALUES ('2025-03-03 00:01Z', 'p1', 200)");
    owner.pipe("time,patient,bpm\n2025-03-03T00:01Z,p1,200", "import heart -").ok();
    owner.run("reseal heart").says(1, &["came late", "--confirm"]);
    assert_close(&doctor.run(query).says(0, &["incomplete"]).out, &before);
    owner.run("reseal heart --confirm").says(0, &["1 stream"]);
    assert_close(&doctor.run(query).ok(), &expected("2025-03-05"));

    create(&owner, "typo", r#""feilds": ["bpm"]"#).says(2, &["no key \"feilds\""]);
    owner.run("view create missing.json").says(1, &["cannot open missing.json"]);
    owner.run("view grant late").says(2, &["PUBLIC_KEY"]);
    owner.run(&format!("{grant} --group staff")).says(2, &["cannot be used with"]);
    owner.run(&grant[..grant.len() - 1]).says(2, &["not copied whole"]);
    owner.run(&format!("{grant} --role nobody")).says(1, &["\"nobody\" got no access"]);
}

#[test]
fn a_writer_imports_and_maintains_its_streams_until_it_is_revoked() {
    let owner = owner();
    let device = Guest::of(&owner);
    owner.run(&format!("writer add heart {} --where patient=p3 --lifetime 2d", device.named())).says(0, &["1 stream"]);
    // A view for the same role leaves it able to write.
    device.is_granted("others", r#""where": {"patient": "p1"}"#);
    let import =
        |row: &str, flags: &str| device.pipe(&format!("time,patient,bpm\n{row}\n"), &format!("import heart - {flags}"));
    assert!(!import("2025-03-01T00:00Z,p3,70", "").says(0, &["imported 1 row"]).err.contains("rollups"));
    import("2025-03-01T00:01Z,p3,71", "--follow").ok();
    import("2025-03-09T00:00Z,p1,1", "").says(4, &[]);
    device.run("maintain --compact-all").says(0, &["heart: compacted 1 row"]);

    let expiry = || match timecrypt_testkit::is_stock() {
        true => owner.run("writer list --format csv").ok(),
        false => owner.sql("SELECT expires FROM timecrypt.writers"),
    };
    let before = expiry();
    // The list shows whole seconds.
    std::thread::sleep(std::time::Duration::from_secs(1));
    owner.run("writer renew").says(0, &["heart: renewed 1 certificate"]);
    assert!(expiry() > before);
    let listed = device.run("writer list --format csv").ok();
    assert!(listed.contains("heart,patient=p3,1,") && listed.contains(&format!("Z,2d,{}", device.key)), "{listed}");

    owner.run(&format!("writer revoke heart {}", device.key)).says(0, &["may still hold", "can still destroy"]);
    import("2025-03-01T00:02Z,p3,72", "").says(4, &[]);
    assert_eq!(owner.run("writer list --format csv").ok().lines().count(), 1);
    assert_eq!(owner.run("query heart --field bpm --stat sum --where patient=p3 --format csv").ok(), "bpm_sum\n141\n");
    owner.run(&format!("view revoke others {}", device.named())).ok();
    assert!(device.user.sql().batch_execute("TABLE tc_heart.heads").is_err());
}

#[test]
fn members_of_a_group_have_its_views() {
    let owner = owner();
    let [nurse, doctor] = [(); 2].map(|()| Guest::of(&owner));
    create(&owner, "ward", r#""fields": ["steps"]"#).ok();
    owner.run("view grant ward --group staff").says(1, &["no group \"staff\""]);
    owner.run(&format!("group add staff {}", nurse.key)).ok();
    owner.run(&format!("view grant ward --group staff --role {}", nurse.user.role)).ok();
    owner.run(&format!("group add staff {}", doctor.named())).ok();
    let (query, expected) = ("query heart --stat sum --format csv", owner.sql("SELECT sum(steps) FROM plain"));
    assert_close(&nurse.run(query).ok(), &expected);

    let remove = format!("group remove staff {}", nurse.key);
    owner.run(&remove).says(0, &["may still hold"]);
    owner.run(&remove).says(1, &["has no member"]);
    nurse.run(query).says(4, &[]);
    assert_close(&doctor.run(query).ok(), &expected);
    assert_eq!(owner.run("group list --format csv").ok(), format!("name,version,member\nstaff,3,{}\n", doctor.key));
    owner.run("view revoke ward --group staff").ok();
    doctor.run(query).says(4, &[]);

    // As after a restore from a backup.
    owner.store.database.admin().batch_execute("DELETE FROM timecrypt.groups WHERE version = 3").unwrap();
    owner.run("group list").says(3, &["group forget"]);
    owner.run("group forget staff").ok();
    assert!(owner.run("group list").ok().contains(&nurse.key));
}

#[test]
fn an_analyst_reads_a_cohort_once_all_have_published() {
    let analyst = owner();
    let members = [(); 3].map(|()| Guest::of(&analyst));
    let cohort = |name: &str| {
        let (key, keys) = (analyst.run("whoami").ok(), members.each_ref().map(|member| &member.key));
        let terms = r#""fields": ["bpm"], "resolution": "1d", "from": "2025-03-01""#;
        analyst
            .file(name, format!(r#"{{"name": "{name}", "analyst": "{}", "members": {keys:?}, {terms}}}"#, key.trim()));
    };
    ["street", "town"].into_iter().for_each(cohort);
    let join = |(number, member): (usize, &Guest)| {
        member
            .pipe(
                &analyst.sql(&format!("SELECT time, bpm FROM plain WHERE steps % 3 = {number}")),
                "import own - --append",
            )
            .ok();
        member.run("cohort join street own --with-past").ok()
    };
    let ids: Vec<_> = members.iter().enumerate().map(join).collect();
    assert!(ids.iter().all(|id| *id == ids[0]) && members[0].run("cohort list").ok().contains(&ids[0]));
    assert!(members[0].run("cohort list --format jsonl").ok().contains(r#""fields":["bpm"]"#));
    members[0].run("cohort join town own").says(1, &["subtracted", "--confirm"]);

    members[0].run("maintain").says(0, &["street: published from 2025-03-01T00:00:00Z to 2025-03-04T00:00:00Z"]);
    members[1].run("cohort publish street").ok();
    analyst.run("cohort query street").says(1, &["1 of 3 members", &members[2].key]);
    members.iter().for_each(|member| _ = member.run("cohort publish --idle").ok());
    let expected = format!(
        "SELECT {}, count(bpm), sum(bpm), avg(bpm) FROM plain GROUP BY 1 ORDER BY 1",
        utc("time_bucket('1 day', time)")
    );
    assert_close(&analyst.run("cohort query street --format csv").ok(), &analyst.sql(&expected));
    for line in ["--every 1h", "--stat max", "--field steps"] {
        analyst.run(&format!("cohort query street {line}")).says(4, &[]);
    }
    members[0].run("cohort query street").says(4, &["another analyst"]);
    members[0].run("cohort leave street").ok();
    members[0].run("cohort publish street").says(1, &["no cohort \"street\""]);
}

#[test]
fn fixed_chunks_hide_how_many_rows_a_window_has() {
    let owner = User::new();
    let rows = owner.sql(
        "SELECT '2025-03-01Z'::timestamptz + n * n * interval '3 s' AS time, sin(n) AS x FROM generate_series(1, 60) n",
    );
    let sizes =
        |table: &str| owner.sql(&format!("SELECT count(DISTINCT length(x)) = 1 AS same FROM tc_{table}.chunks"));
    owner.pipe(&rows, "import loose - --window 1h").ok();
    owner.pipe(&rows, "import fixed - --window 1h --chunk-bytes 1024").ok();
    assert_eq!([sizes("loose"), sizes("fixed")], ["same\nf\n", "same\nt\n"]);
    assert_eq!(owner.run("export fixed").ok(), owner.run("export loose").ok());
    owner.pipe(&rows, "import fixed - --chunk-bytes 512").says(1, &["is 1024, and cannot change"]);
    owner.pipe(&rows, "import other - --chunk-bytes 1").says(2, &[]);
    owner.pipe(&rows, "import fixed - --compact-chunks").says(1, &["are padded, and that cannot change"]);
    owner.pipe(&rows, "import compact - --compact-chunks").ok();
    assert!(owner.store.owner.client().table("compact").unwrap().has_compact_chunks());
}

#[test]
fn a_damaged_table_does_not_keep_the_views_of_others_from_being_revoked() {
    let owner = owner();
    let doctor = Guest::of(&owner);
    doctor.is_granted("doctor", r#""resolution": "1d""#);
    owner.pipe("time,n\n2025-01-01,1\n", "import broken -").ok();
    owner.sql("UPDATE tc_broken.directory SET entry = entry || '\\x00'::bytea");
    assert!(owner.run("view list").says(3, &["broken"]).out.contains("doctor"));
    owner.run(&format!("view revoke doctor {}", doctor.key)).ok();
    doctor.run("query heart").says(4, &[]);
}

#[test]
fn an_export_has_the_tags_that_its_view_shows() {
    let owner = owner();
    let reader = Guest::of(&owner);
    reader.is_granted("steps", r#""fields": ["steps"]"#);
    let expected = owner.sql(&format!("SELECT {} AS time, steps FROM plain", utc("time").replace("SS", "SS.US")));
    let sorted = |csv: &str| csv.lines().map(String::from).collect::<std::collections::BTreeSet<_>>();
    assert_eq!(sorted(&reader.run("export heart").ok()), sorted(&expected));
    for line in ["query heart --by patient", "export heart --where patient=p1"] {
        reader.run(line).says(4, &["does not show heart.patient"]);
    }
}
