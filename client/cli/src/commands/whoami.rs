//! `timecrypt whoami`

use crate::context::Context;
use crate::error::Result;
use crate::output::print;

pub fn run(context: &Context) -> Result<()> {
    print(context.home()?.public_key())
}
