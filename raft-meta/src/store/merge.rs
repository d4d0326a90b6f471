//! Merging two ordered runs of records, from either end.

use std::cmp::Ordering;

/// A record, or the failure to read one.
pub(super) trait Keyed {
    /// A failure has no key, and comes out as soon as it is met.
    fn key(&self) -> Option<&[u8]>;
}

/// The records of two iterators in the order of their keys. Where both have a key, `upper`'s record
/// hides `lower`'s.
pub(super) struct Merge<U: Iterator, L: Iterator> {
    upper: Ends<U>,
    lower: Ends<L>,
}

impl<U: Iterator, L: Iterator> Merge<U, L> {
    pub(super) fn new(upper: U, lower: L) -> Self {
        let upper = Ends { rest: upper, peeked: [None, None] };
        Self { upper, lower: Ends { rest: lower, peeked: [None, None] } }
    }
}

impl<T: Keyed, U, L> Merge<U, L>
where
    U: DoubleEndedIterator<Item = T>,
    L: DoubleEndedIterator<Item = T>,
{
    fn take_from(&mut self, is_back: bool) -> Option<T> {
        let (upper, lower) = (self.upper.peek(is_back), self.lower.peek(is_back));
        let order = match (upper.as_ref().map(T::key), lower.as_ref().map(T::key)) {
            (_, None) | (Some(None), _) => Ordering::Less,
            (None, _) | (_, Some(None)) => Ordering::Greater,
            (Some(upper), Some(lower)) if is_back => lower.cmp(&upper),
            (Some(upper), Some(lower)) => upper.cmp(&lower),
        };
        lower.take_if(|_| order.is_eq());
        if order.is_le() { upper.take() } else { lower.take() }
    }
}

impl<T: Keyed, U, L> Iterator for Merge<U, L>
where
    U: DoubleEndedIterator<Item = T>,
    L: DoubleEndedIterator<Item = T>,
{
    type Item = T;

    fn next(&mut self) -> Option<T> {
        self.take_from(false)
    }
}

impl<T: Keyed, U, L> DoubleEndedIterator for Merge<U, L>
where
    U: DoubleEndedIterator<Item = T>,
    L: DoubleEndedIterator<Item = T>,
{
    fn next_back(&mut self) -> Option<T> {
        self.take_from(true)
    }
}

/// An iterator whose first and last items can be looked at.
struct Ends<I: Iterator> {
    rest: I,
    peeked: [Option<I::Item>; 2],
}

impl<I: DoubleEndedIterator> Ends<I> {
    fn peek(&mut self, is_back: bool) -> &mut Option<I::Item> {
        let (near, far) = (usize::from(is_back), usize::from(!is_back));
        if self.peeked[near].is_none() {
            let next = if is_back { self.rest.next_back() } else { self.rest.next() };
            self.peeked[near] = next.or_else(|| self.peeked[far].take());
        }
        &mut self.peeked[near]
    }
}
