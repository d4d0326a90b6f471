//! The states that a drive passes through, as the shard's leader sees them.

/// What a drive is good for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Up,
    /// It serves, and is to be emptied: it is being drained, or fails many commands.
    Leaving,
    /// It does not serve, and is expected back.
    Away,
    /// Its data is to be copied again, though it may yet come back.
    Lost,
    /// It never will.
    Gone,
}

impl Condition {
    pub(crate) fn is_to_be_emptied(self) -> bool {
        !matches!(self, Self::Up | Self::Away)
    }
}
