//! The sampling context, on the mock backend.

mod backtracking;
mod constraint_description;
mod drafting;
mod extraction;
mod forced_ending;
mod image_files;
mod images;
mod json_layout;
mod parallel;
mod prefix_cache;
mod queue;
mod repetition;
mod replies;
mod requests;
mod scoring;
mod sessions;
mod soak;
#[path = "../support/mod.rs"]
mod support;
