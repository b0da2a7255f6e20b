//! Keeps one copy of a text that thousands of objects repeat. In a sweep of 5,000 nodes that saves several MiB.

use std::{cell::RefCell, collections::VecDeque, sync::Arc};

/// One cluster has a dozen or so: its subscription, region and subnets, and its resource groups in several letter cases.
const REMEMBERED: usize = 32;

thread_local! {
    static RECENT: RefCell<VecDeque<Arc<str>>> = const { RefCell::new(VecDeque::new()) };
}

/// The result is always equal to `text`. Only its address depends on earlier calls.
pub fn text(text: &str) -> Arc<str> {
    RECENT.with_borrow_mut(|recent| {
        recent.iter().find(|known| known.as_ref() == text).cloned().unwrap_or_else(|| {
            let new = Arc::<str>::from(text);
            recent.truncate(REMEMBERED - 1);
            recent.push_front(new.clone());
            new
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_text_shares_a_copy() {
        let [first, other_case, again] = ["MC_group", "mc_group", "MC_group"].map(text);
        assert!(Arc::ptr_eq(&first, &again));
        assert_eq!((&*first, &*other_case), ("MC_group", "mc_group"));
    }

    #[test]
    fn an_old_text_is_forgotten() {
        let old = text("old");
        (0..REMEMBERED).for_each(|number| drop(text(&number.to_string())));
        assert_eq!(Arc::strong_count(&old), 1);
    }
}
