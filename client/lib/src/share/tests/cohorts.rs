//! What a cohort's analyst can open.

use super::*;
use timecrypt_core::field::Element;
use timecrypt_seal::crypto::aead;
use timecrypt_seal::crypto::prf::Label;

#[test]
fn only_the_total_of_all_members_in_one_bucket_loses_its_masks() {
    let store = Store::new();
    let (analyst, users) = (client_of(&store.owner), [(); 3].map(|()| store.add_user()));
    let keys = users.each_ref().map(|user| client_of(user).home().public_key().to_string());
    let terms = r#""name": "c", "fields": ["x"], "resolution": "1h", "from": "1970-01-01""#;
    let cohort = format!(r#"{{{terms}, "analyst": "{}", "members": {keys:?}}}"#, analyst.home().public_key());
    let cohort: Cohort = cohort.parse().unwrap();
    for member in users.iter().map(client_of) {
        let table = member.create_table(&spec()).unwrap();
        write(&table, &["a"], 0..3).unwrap();
        member.join_cohort(&cohort, &table, &Filter::all(), true, Leaks::Refuse).unwrap();
        member.publish(&member.memberships().unwrap()[0], Closing::Passed).unwrap();
    }

    let sql =
        "SELECT (extract(epoch FROM bucket) * 1e6)::int8, member, envelope FROM timecrypt.contributions ORDER BY 1, 2";
    let open = |row: &postgres::Row| {
        let (bucket, member, envelope): (i64, i32, &[u8]) = (row.get(0), row.get(1), row.get(2));
        let pair = analyst.home().identity().pair_key(cohort.members()[member as usize], &cohort.id()).unwrap();
        let key = pair.derive(Label::CONTRIBUTION, &[&member.to_le_bytes(), &bucket.to_le_bytes(), &envelope[1..17]]);
        let plain = aead::open(&key, &[], &envelope[17..]).unwrap();
        plain.as_chunks().0.iter().map(|lane| Element::from_bytes(*lane)).collect::<Vec<_>>()
    };
    let opened: Vec<_> = store.database.admin().query(sql, &[]).unwrap().iter().map(open).collect();
    assert_eq!(opened.len(), 6);

    // Each contribution is left out, added or subtracted. Without masks, these lanes are below 2^85.
    for choice in 1..3_u32.pow(6) {
        let signs: Vec<_> = (0..6).map(|at| [0, 1, -1][(choice / 3_u32.pow(at) % 3) as usize]).collect();
        let is_of_totals = signs.chunks(3).all(|bucket| bucket.iter().all(|&sign| sign == bucket[0]));
        let lanes = (0..3).map(|lane| {
            let terms = opened.iter().zip(&signs).map(|(lanes, &sign)| lanes[lane] * Element::from_signed(sign));
            terms.fold(Element::default(), |sum, term| sum + term).to_signed()
        });
        let lanes: Vec<_> = lanes.collect();
        assert!(lanes.iter().all(|lane| (lane.abs() >> 85 == 0) == is_of_totals), "{signs:?}");
        assert!(signs != [1, 1, 1, 0, 0, 0] || lanes == [3, (3 * i128::from(value("a", 0))) << 62, 0]);
    }
}
