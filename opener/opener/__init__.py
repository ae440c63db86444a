"""Opens a pg_timecrypt table with its owner's identity. Written from the page on formats, not from the Rust code."""
