//! Fusions around attention.

use super::Pass;

impl Pass<'_, '_> {
    pub(super) fn attention_rules(&mut self, _index: usize) {}
}
