//! From IR to an object file: parse, verify, optimise and emit.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::ptr::null_mut;

use super::api::{Api, Handle, Owned};
use crate::error::{Result, ensure};
use crate::exec::Compiler;
use crate::uop::Code;

const PASSES: &std::ffi::CStr = c"default<O2>";

const RETURN_STATUS: i32 = 2;
const DEFAULT_EFFORT: i32 = 2;
const OBJECT_FILE: i32 = 1;
const ERROR: i32 = 0;
/// A relocation mode and a code model.
const NEAR: (i32, i32) = (2, 3);
const FAR: (i32, i32) = (1, 6);
/// Older JITs map code and constants apart, at any distance.
const FIRST_WITH_ONE_MAPPING: u32 = 18;

/// What code is generated for.
#[derive(Clone, Debug)]
pub(super) struct Machine {
    /// `None` is this process's.
    pub triple: Option<&'static str>,
    /// `None` is this one, with all its features.
    pub processor: Option<&'static str>,
    pub extensions: &'static [&'static str],
    /// What a device must have to run the code.
    pub requirements: String,
}

impl Machine {
    /// The triple, the processor and its features.
    fn resolve(&self, api: &Api) -> [String; 3] {
        // SAFETY: each function gives a message.
        let ask = |question: unsafe extern "C" fn() -> _| unsafe { api.take(question()) };
        let triple = self.triple.map_or_else(|| ask(api.host_triple), Into::into);
        match self.processor {
            Some(processor) => {
                let features: Vec<String> = self.extensions.iter().map(|name| format!("+{name}")).collect();
                [triple, processor.into(), features.join(",")]
            }
            None => [triple, ask(api.host_processor), ask(api.host_features)],
        }
    }
}

impl Compiler for Machine {
    fn requirements(&self) -> String {
        self.requirements.clone()
    }

    fn identity(&self) -> Result<String> {
        let api = Api::get()?;
        Ok(format!("LLVM {:?} {:?} {PASSES:?} {:?}", api.version, api.path, self.resolve(api)))
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        let api = Api::get()?;
        let [triple, processor, features] = self.resolve(api).map(|text| CString::new(text).unwrap_or_default());
        let (relocation, model) =
            if self.triple.is_none() && api.version[0] < FIRST_WITH_ONE_MAPPING { FAR } else { NEAR };
        let mut errors: Vec<String> = Vec::new();
        // SAFETY: the calls follow LLVM's headers. All handles are this thread's own, and the context, which owns the
        // module, is dropped before `errors`.
        let object = unsafe {
            let (mut target, mut module, mut object) = (null_mut(), null_mut(), null_mut());
            api.attempt("find the target", |message| (api.find_target)(triple.as_ptr(), &mut target, message))?;
            let [triple, processor, features] = [&triple, &processor, &features].map(|text| text.as_ptr());
            let machine = (api.create_machine)(target, triple, processor, features, DEFAULT_EFFORT, relocation, model);
            ensure!(!machine.is_null(), Compile, "LLVM generates no code for {}", self.resolve(api)[0]);
            let machine = Owned(machine, api.dispose_machine);
            let context = Owned((api.create_context)(), api.dispose_context);
            (api.set_diagnostic_handler)(context.0, keep_errors, (&raw mut errors).cast());

            let source = (api.copy_to_buffer)(code.source.as_ptr(), code.source.len(), c"kernel".as_ptr());
            api.attempt("parse it", |message| (api.parse)(context.0, source, &mut module, message))?;
            (api.set_triple)(module, triple);
            (api.set_layout)(module, Owned((api.create_layout)(machine.0), api.dispose_layout).0);
            api.attempt("verify it", |message| (api.verify)(module, RETURN_STATUS, message))?;

            // The schedule has chosen the vectors.
            let options = Owned((api.create_pass_options)(), api.dispose_pass_options);
            for switch in [api.set_loop_vectorisation, api.set_loop_interleaving, api.set_slp_vectorisation] {
                switch(options.0, 0);
            }
            api.check("optimise it", (api.run_passes)(module, PASSES.as_ptr(), machine.0, options.0))?;
            api.attempt("compile it", |message| (api.emit)(machine.0, module, OBJECT_FILE, message, &mut object))?;
            let object = Owned(object, api.dispose_buffer);
            std::slice::from_raw_parts((api.buffer_start)(object.0), (api.buffer_size)(object.0)).to_vec()
        };
        ensure!(errors.is_empty(), Compile, "LLVM cannot compile it: {}", errors.join("; "));
        Ok(object)
    }
}

/// With no handler, LLVM ends the process on an error.
unsafe extern "C" fn keep_errors(diagnostic: Handle, errors: Handle) {
    let Ok(api) = Api::get() else { return };
    // SAFETY: LLVM passes a live diagnostic, and the list that `compile` gave it.
    unsafe {
        if (api.diagnostic_severity)(diagnostic) == ERROR {
            (*errors.cast::<Vec<String>>()).push(api.take((api.diagnostic_text)(diagnostic)));
        }
    }
}
