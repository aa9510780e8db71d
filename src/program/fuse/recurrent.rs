//! Fusions around recurrences.

use super::Pass;

impl Pass<'_, '_> {
    pub(super) fn recurrent_rules(&mut self, _index: usize) {}
}
