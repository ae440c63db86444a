//! `timecrypt image`, `mirror` and `query --oblivious`

use timecrypt_testkit::Store;

use crate::user::{Run, User};

#[test]
fn a_query_is_answered_by_two_stores_or_says_why_not() {
    let (user, second) = (User::new(), Store::second());
    let row = |n: u32| format!("2025-03-01T{:02}:{:02}:00Z,h{},{}\n", n / 6, n % 6 * 10, n % 2, n * n % 17);
    let csv = "time,host,n\n".to_owned() + &(0..144).map(row).collect::<String>();
    user.pipe(csv, "import t - --tag host --window 1h").ok();
    user.run("maintain --compact-all").ok();
    let run = |line: &str| Run::new(user.command(line).env("TIMECRYPT_SECOND_STORE", &second.owner.url), "");
    let query = "query t --by host --every 6h --format csv";

    user.run(&format!("{query} --oblivious")).says(2, &["--second-store"]);
    run("mirror t").says(1, &["timecrypt image"]);
    run("image t --resolution 90m").says(2, &["multiple"]);
    run("image t --resolution 2h").ok();
    run(&format!("{query} --oblivious")).says(1, &["timecrypt mirror"]);
    run("mirror t").says(0, &["copied 48 records"]);
    let open = run(&format!("{query} --stat count,sum,avg")).ok();
    assert_eq!((open.lines().count(), &run(&format!("{query} --oblivious")).ok()), (9, &open));

    let ragged = format!("{query} --stat stddev,max --from 2025-03-01T01:15:00Z");
    run(&format!("{ragged} --oblivious")).says(1, &["cannot be answered obliviously", "image with points"]);
    run("image t --points").ok();
    run("mirror t").says(1, &["all points", "--confirm"]);
    run("mirror t --confirm").says(0, &["copied 48 records"]);
    assert_eq!(run(&format!("{ragged} --oblivious --batch-pages 64")).ok(), run(&ragged).ok());
    run(&format!("{query} --oblivious --batch-pages 5")).says(2, &["16, 64"]);
    run("image t --drop").ok();
    run(&format!("{query} --oblivious")).says(1, &["has no image"]);
}
