//! What a whole file shows about its columns, and what follows from that.

pub mod column;
pub mod extent;
pub mod folds;
pub mod plan;
pub mod time;

use crate::terminal::quoted;

/// How many cells are of some sort, and the first of them.
#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub count: u64,
    pub line: u64,
    pub text: String,
}

impl Tally {
    #[inline]
    pub fn add(&mut self, line: u64, text: &str) {
        if self.count == 0 {
            self.line = line;
            self.text.extend(text.chars().take(100));
        }
        self.count += 1;
    }

    pub fn any(&self) -> bool {
        self.count > 0
    }

    pub fn example(&self) -> String {
        format!("{} on line {}", quoted(&self.text), self.line)
    }
}
