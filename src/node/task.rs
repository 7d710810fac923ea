//! Closures on libuv workers.

use napi::bindgen_prelude::*;

use super::error::catch_error;
use crate::host::HostResult;

/// A closure for a libuv worker thread. Its result is passed to JavaScript unchanged.
pub struct BlockingTask<T>(Option<Box<dyn FnOnce() -> HostResult<T> + Send>>);

impl<T: ToNapiValue + TypeName + Send + 'static> Task for BlockingTask<T> {
    type Output = T;
    type JsValue = T;

    fn compute(&mut self) -> Result<T> {
        catch_error(self.0.take().expect("a task runs once"))
    }

    fn resolve(&mut self, _: Env, output: T) -> Result<T> {
        Ok(output)
    }
}

pub fn spawn_blocking<T>(task: impl FnOnce() -> HostResult<T> + Send + 'static) -> AsyncTask<BlockingTask<T>>
where
    BlockingTask<T>: Task,
{
    AsyncTask::new(BlockingTask(Some(Box::new(task))))
}
