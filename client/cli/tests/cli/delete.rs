//! `timecrypt delete`

use crate::user::User;

#[test]
fn it_deletes_a_range_a_stream_or_everything_and_nothing_by_default() {
    let user = User::new();
    let rows = "time,h,v\n2024-01-01T00:10Z,x,1\n2024-01-01T00:20Z,x,2\n2024-01-02T00:00Z,x,3\n2024-01-01T00:20Z,y,4\n2024-01-03T00:00Z,z,5\n";
    user.pipe(rows, "import t - --tag h").ok();
    let left = || user.run("query t --field v --stat count,sum --format csv").ok().replace("v_count,v_sum\n", "");

    user.run("delete t").says(2, &["--all"]);
    user.run("delete t --all --where h=x").says(2, &["--all"]);
    user.run("delete t --where v=1").says(2, &["--where"]);
    user.run("delete t --from 2024-01-02 --to 2024-01-01").says(2, &["after"]);
    user.run("delete nothing --all").says(1, &["nothing"]);
    user.run("delete t --where h=nobody").says(0, &["deleted 0 rows"]);
    assert_eq!(left(), "5,15\n");

    user.run("delete t --where h=x --from 2024-01-01T01:15 --to 2024-01-02T01:00 --timezone +01:00")
        .says(0, &["deleted 1 row "]);
    assert_eq!(left(), "4,13\n");
    user.run("delete t --where h=y --where h=z").says(0, &["deleted 2 rows"]);
    assert_eq!(left(), "2,4\n");
    user.run("delete t --all").says(0, &["deleted 2 rows"]);
    assert_eq!(user.run("export t").ok(), "time,h,v\n");
}
