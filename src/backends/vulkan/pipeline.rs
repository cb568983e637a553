//! From a kernel's source to its binary, and from that to pipelines.

use std::ffi::CString;
use std::sync::{Arc, OnceLock};

use ash::vk;

use super::adapter::{checked, failed};
use super::context::{Context, Owned, owned};
use super::spirv::assemble;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::{Compiler, Kernel};
use crate::lower::Warps;
use crate::uop::{Code, LaunchNeeds};

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(super) struct Binary {
    /// The second is for when one of the arguments at the `aligned` positions is not.
    modules: [Vec<u32>; 2],
    aligned: Vec<usize>,
    items: u32,
    pub loops_over_groups: bool,
    /// The pipeline cache of the driver that has compiled it, which any other ignores.
    cache: Vec<u8>,
}

impl Binary {
    pub fn new(name: &str, source: &str, needs: &LaunchNeeds) -> Result<Self> {
        let mut sizes = source.split_whitespace().skip_while(|&word| word != "LocalSize");
        let items = sizes.nth(1).and_then(|items| items.parse().ok()).unwrap_or(0);
        ensure!(items > 0 && source.contains(&format!("{name:?}")), Compile, "it has no such entry with a `LocalSize`");
        let (modules, aligned) = ([assemble(source)?, assemble(&needs.unaligned)?], needs.aligned.clone());
        Ok(Self { modules, aligned, items, loops_over_groups: needs.loops_over_groups, cache: Vec::new() })
    }
}

/// It makes binaries with these requirements. With a device it also has the driver compile.
pub(super) struct Assembler(pub String, pub Option<Arc<Context>>);

impl Compiler for Assembler {
    fn identity(&self) -> Result<String> {
        let of = |own: &Arc<Context>| format!("{} {:x?}", own.adapter.name, own.adapter.properties.pipeline_cache_uuid);
        Ok(self.1.as_ref().map(|context| of(context) + env!("CARGO_PKG_VERSION")).unwrap_or_default())
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        let mut binary = Binary::new(&code.name, &code.source, &code.needs)?;
        if let Some(context) = &self.1 {
            // SAFETY: the source was rendered by the lowering, or the caller has allowed raw code.
            let loaded = unsafe { Loaded::new(context, &code.name, binary.clone()) }?;
            // SAFETY: the cache is live.
            binary.cache = unsafe { checked!(context.device, get_pipeline_cache_data(loaded.cache.raw)) }?;
        }
        rmp_serde::to_vec(&binary).map_err(|error| Error::new(ErrorKind::Compile, error.to_string()))
    }

    fn requirements(&self) -> String {
        self.0.clone()
    }
}

pub(super) struct Loaded {
    pub binary: Binary,
    name: CString,
    /// That of the second module is made only when it is needed.
    pipelines: [OnceLock<Result<Owned<vk::Pipeline>>>; 2],
    cache: Owned<vk::PipelineCache>,
}

impl Loaded {
    /// The binary is code.
    pub unsafe fn new(context: &Arc<Context>, name: &str, binary: Binary) -> Result<Self> {
        let request = vk::PipelineCacheCreateInfo::default().initial_data(&binary.cache);
        // SAFETY: a driver looks at the header of a cache, and ignores one that is not its own.
        let cache = unsafe { owned!(context, create_pipeline_cache(request), destroy_pipeline_cache) }?;
        let this = Self { binary, name: CString::new(name).unwrap_or_default(), pipelines: Default::default(), cache };
        this.pipeline(&[]).map(|_| this)
    }

    /// The pipeline that suits these arguments.
    pub fn pipeline(&self, arguments: &[u64]) -> Result<vk::Pipeline> {
        let is_off = |&position: &usize| arguments.get(position).is_some_and(|address| address % 16 != 0);
        let which = usize::from(self.binary.aligned.iter().any(is_off));
        let made = self.pipelines[which].get_or_init(|| self.create(&self.binary.modules[which]));
        made.as_ref().map(|pipeline| pipeline.raw).map_err(Clone::clone)
    }

    fn create(&self, words: &[u32]) -> Result<Owned<vk::Pipeline>> {
        let (context, warp) = (self.cache.context.clone(), Warps::ITEMS as u32);
        let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default().required_subgroup_size(warp);
        let mut stage = vk::PipelineShaderStageCreateInfo::default().stage(vk::ShaderStageFlags::COMPUTE);
        if context.adapter.sizes_subgroups && self.binary.items.is_multiple_of(warp) {
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS).push_next(&mut size);
        }
        let request = vk::ComputePipelineCreateInfo::default().flags(vk::PipelineCreateFlags::DISPATCH_BASE);
        let code = vk::ShaderModuleCreateInfo::default().code(words);
        // SAFETY: whoever loaded the module has vouched for it, and a pipeline does not need it once it is made.
        unsafe {
            let module = owned!(context, create_shader_module(code), destroy_shader_module)?;
            let request = [request.layout(context.layout).stage(stage.name(&self.name).module(module.raw))];
            let made = context.device.create_compute_pipelines(self.cache.raw, &request, None);
            let raw = made.map_err(|(_, status)| failed("create_compute_pipelines", status))?[0];
            Ok(Owned { raw, context, destroy: ash::Device::destroy_pipeline })
        }
    }
}

impl Kernel for Loaded {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}
