//! `timecrypt upgrade` on the tables of release 0.1.0.

use std::process::Stdio;
use std::time::{Duration, Instant};

use rand::prelude::*;

use crate::release::Release;
use crate::scene::{MEMBERS, OWNERS, Scene};
use crate::server::psql;
use crate::stored::read;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

fn scene() -> Scene {
    Release::of("0.1.0").install()
}

/// How many of the owner's heads have each format.
fn formats(scene: &Scene) -> String {
    let heads =
        ["kinds", "heart", "aged", "ledger", "cardiogram"].map(|table| format!("SELECT head FROM tc_{table}.heads"));
    let sql = format!(
        "SELECT get_byte(timecrypt._head_body(head), 0), count(*) FROM ({}) h GROUP BY 1 ORDER BY 1",
        heads.join(" UNION ALL ")
    );
    scene.store("postgres", &format!("\\pset tuples_only on\n{sql}")).ok()
}

#[test]
fn until_the_store_is_upgraded_a_use_of_it_names_that_step() {
    let scene = Release::of("0.1.0").restore();
    for line in ["tables", "query heart", "upgrade"] {
        scene.run("owner", line).says(1, &["older than this client", "`timecrypt store init`"]);
    }
}

#[test]
fn until_its_owner_upgrades_a_table_every_use_of_it_names_that_step() {
    let scene = scene();
    let before = formats(&scene);
    let uses = [
        ("owner", "query heart"),
        ("nurse", "export heart"),
        ("owner", "delete heart --all"),
        ("owner", "rekey heart"),
    ];
    for (who, line) in uses {
        scene.run(who, line).says(1, &["0.1.0", "`timecrypt upgrade`"]);
    }
    scene.pipe("owner", "time,cents\n2025-04-01,1\n", "import ledger -").says(1, &["`timecrypt upgrade`"]);
    scene.gateway("SELECT count(*) FROM ecg").says(3, &["`timecrypt upgrade`"]);
    scene.run("nurse", "upgrade heart").says(4, &["owner"]);
    assert_eq!(formats(&scene), before);

    scene.run("owner", "upgrade heart").says(0, &["heart: upgraded, after checking", "still shows every tag"]);
    scene.run("owner", "upgrade heart").says(0, &["heart: is up to date"]);
    scene.run("owner", "maintain kinds ledger").ok();
    scene.run("owner", "upgrade aged").ok();
    MEMBERS.into_iter().for_each(|who| drop(scene.run(who, "upgrade").ok()));
    let server = scene.server.cluster.url();
    psql(&server, "ALTER SYSTEM SET timecrypt.maintenance_interval = 1; SELECT pg_reload_conf()").ok();
    let deadline = Instant::now() + Duration::from_secs(120);
    while !formats(&scene).starts_with('2') {
        assert!(Instant::now() < deadline, "the gateway's worker has not upgraded its table");
        std::thread::sleep(Duration::from_millis(200));
    }
    psql(&server, "ALTER SYSTEM SET timecrypt.maintenance_interval = 0; SELECT pg_reload_conf()").ok();
    assert_eq!(scene.gateway("SELECT * FROM ecg ORDER BY at").ok(), scene.plain("SELECT * FROM ecg ORDER BY at"));
}

/// `TIMECRYPT_KILLS` is about how often, and `TIMECRYPT_SEED` picks the moments.
#[test]
fn an_upgrade_that_is_killed_at_random_is_finished_by_the_next() {
    let (mut rng, mut kills, mut halfway) = (StdRng::seed_from_u64(setting("TIMECRYPT_SEED", 0)), 0, 0);
    while kills < setting("TIMECRYPT_KILLS", 10) {
        let (scene, start) = (scene(), Instant::now());
        scene.run("owner", "tables").ok();
        // Each run may get a little further than the last.
        let mut most = start.elapsed();
        loop {
            let mut child =
                scene.command("owner", "upgrade").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            std::thread::sleep(most.mul_f64(rng.random_range(0.3..1.0)));
            child.kill().unwrap();
            match child.wait().unwrap().code() {
                None => (kills, most) = (kills + 1, most.mul_f64(1.1)),
                Some(status) => break assert_eq!(status, 0),
            }
            halfway += u64::from(formats(&scene).lines().count() == 2);
        }
        OWNERS.into_iter().for_each(|who| drop(scene.run(who, "upgrade").ok()));
        read(&scene);
    }
    println!("{kills} upgrades were killed, {halfway} of them with some heads in each format");
    assert!(halfway > 0);
}

#[test]
fn an_upgrade_signs_no_record_that_its_writer_did_not() {
    let scene = scene();
    let record = |relation| {
        format!("(stream, chain, seq) = (SELECT stream, chain, seq FROM tc_aged.{relation} ORDER BY time LIMIT 1)")
    };
    let first = "time = (SELECT min(time) FROM tc_ledger.chunks)";
    let meddling = format!(
        "CREATE TABLE public.kept AS TABLE tc_aged.digests; UPDATE tc_aged.digests SET bpm = steps WHERE {};
         UPDATE tc_ledger.chunks SET cents = set_byte(cents, 3, get_byte(cents, 3) # 1) WHERE {first}",
        record("digests")
    );
    scene.store("postgres", &meddling).ok();
    let run = scene.run("owner", "upgrade");
    run.says(3, &[r#"table "aged""#, r#"table "ledger""#, "not those that their writers signed", "--drop-damaged"]);
    scene.run("owner", "query aged").says(1, &["`timecrypt upgrade`"]);
    scene.run("owner", "query heart").ok();

    // From a backup, all of it comes through.
    let repair = "UPDATE tc_aged.digests d SET bpm = k.bpm FROM public.kept k
                  WHERE (d.stream, d.chain, d.seq) = (k.stream, k.chain, k.seq)";
    scene.store("postgres", repair).ok();
    scene.run("owner", "upgrade aged").ok();
    scene.run("owner", "audit aged").ok();

    scene.run("owner", "upgrade ledger --drop-damaged").says(0, &["gave up 1 damaged record"]);
    let left = scene.plain("SELECT sum(cents) FROM ledger WHERE time >= '2025-03-01 01:00Z'");
    let line = "query ledger --stat sum --format csv";
    assert_eq!(scene.run("owner", line).ok().lines().nth(1), left.lines().nth(1));
}
