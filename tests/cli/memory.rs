//! Memory, copies and burn-in.
