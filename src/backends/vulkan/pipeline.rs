//! From a kernel's source to its binary, and from that to pipelines.

use std::ffi::CString;
use std::sync::{Arc, OnceLock};

use ash::vk;

use super::adapter::failed;
use super::context::Context;
use super::limits::Limits;
use super::spirv::assemble;
use crate::error::{Result, bail};
use crate::exec::{Compiler, Kernel};
use crate::lower::Warps;
use crate::uop::Code;

/// A binary is five parts, each after its length in words: the module, the one for arguments that are not aligned, the
/// positions of those, whether it loops over its groups, and the pipeline cache of the driver that has compiled it.
fn join(parts: &[&[u32]]) -> Vec<u8> {
    let words = parts.iter().flat_map(|part| [part.len() as u32].into_iter().chain(part.iter().copied()));
    words.flat_map(u32::to_le_bytes).collect()
}

fn split(binary: &[u8]) -> Option<[Vec<u32>; 5]> {
    let mut words = binary.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
    let part = |_| words.next().and_then(|length| (0..length).map(|_| words.next()).collect::<Option<Vec<u32>>>());
    (0..5).map(part).collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// With a device it also has the driver compile. Any other driver ignores that part of a binary.
pub(super) struct Assembler {
    pub limits: Limits,
    pub context: Option<Arc<Context>>,
}

impl Compiler for Assembler {
    fn identity(&self) -> Result<String> {
        let of = |context: &Arc<Context>| {
            let (name, cache) = (&context.adapter.name, context.adapter.properties.pipeline_cache_uuid);
            format!("uopc {} for {name} {cache:x?}", env!("CARGO_PKG_VERSION"))
        };
        Ok(self.context.as_ref().map(of).unwrap_or_default())
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        let (needs, module) = (&code.needs, assemble(&code.source)?);
        let unaligned = if needs.aligned.is_empty() { Vec::new() } else { assemble(&needs.unaligned)? };
        let aligned: Vec<u32> = needs.aligned.iter().map(|&position| position as u32).collect();
        let binary = |cache: &[u8]| {
            let bytes: Vec<u32> =
                cache.chunks(4).map(|word| word.iter().rfold(0, |all, &byte| all << 8 | u32::from(byte))).collect();
            let cache = [&[cache.len() as u32], &bytes[..]].concat();
            join(&[&module, &unaligned, &aligned, &[needs.loops_over_groups.into()], &cache])
        };
        let Some(context) = &self.context else { return Ok(binary(&[])) };
        // SAFETY: the source was rendered by the lowering, or the caller has allowed raw code. The cache is live.
        let cache =
            unsafe { context.device.get_pipeline_cache_data(Loaded::new(context, &code.name, &binary(&[]))?.cache) };
        Ok(binary(&cache.map_err(failed("vkGetPipelineCacheData"))?))
    }

    fn requirements(&self) -> String {
        self.limits.requirements()
    }
}

pub(super) struct Loaded {
    pub loops_over_groups: bool,
    name: CString,
    aligned: Vec<u32>,
    /// Each module with its pipeline. That of the second is made only when it is needed.
    variants: [(Vec<u32>, OnceLock<Result<vk::Pipeline>>); 2],
    cache: vk::PipelineCache,
    context: Arc<Context>,
}

impl Loaded {
    /// The binary is code.
    pub unsafe fn new(context: &Arc<Context>, name: &str, binary: &[u8]) -> Result<Self> {
        let (Some([module, unaligned, aligned, loops, cache]), Ok(name)) = (split(binary), CString::new(name)) else {
            bail!(Compile, "its binary is not one for Vulkan")
        };
        let length = cache.first().map_or(0, |&bytes| bytes as usize);
        let cache: Vec<u8> = cache.iter().skip(1).flat_map(|word| word.to_le_bytes()).take(length).collect();
        // SAFETY: a driver looks at the header of a cache, and ignores one that is not its own.
        let cache = unsafe {
            context.device.create_pipeline_cache(&vk::PipelineCacheCreateInfo::default().initial_data(&cache), None)
        };
        let (cache, variants) =
            (cache.map_err(failed("vkCreatePipelineCache"))?, [module, unaligned].map(|own| (own, OnceLock::new())));
        let this = Self { loops_over_groups: loops == [1], name, aligned, variants, cache, context: context.clone() };
        this.pipeline(&[]).map(|_| this)
    }

    /// The pipeline that suits these arguments.
    pub fn pipeline(&self, arguments: &[u64]) -> Result<vk::Pipeline> {
        let is_off = |&position: &u32| arguments.get(position as usize).is_some_and(|address| address % 16 != 0);
        let (module, pipeline) = &self.variants[usize::from(self.aligned.iter().any(is_off))];
        pipeline.get_or_init(|| self.create(module)).clone()
    }

    fn create(&self, words: &[u32]) -> Result<vk::Pipeline> {
        let (Context { device, adapter, layout, .. }, warp) = (&*self.context, Warps::ITEMS as u32);
        let Some(items) = super::spirv::items_of(words, &self.name) else {
            bail!(Compile, "its source has no entry point of that name with a `LocalSize`")
        };
        let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default().required_subgroup_size(warp);
        let mut stage =
            vk::PipelineShaderStageCreateInfo::default().stage(vk::ShaderStageFlags::COMPUTE).name(&self.name);
        if adapter.asks_for_warps && items >= warp {
            let is_full = vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS;
            stage = stage.flags(if items % warp == 0 { is_full } else { Default::default() }).push_next(&mut size);
        }
        let request =
            vk::ComputePipelineCreateInfo::default().flags(vk::PipelineCreateFlags::DISPATCH_BASE).layout(*layout);
        // SAFETY: whoever loaded the module has vouched for it, and a pipeline does not need it once it is made.
        unsafe {
            let module = device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(words), None);
            let module = module.map_err(failed("vkCreateShaderModule"))?;
            let created = device.create_compute_pipelines(self.cache, &[request.stage(stage.module(module))], None);
            device.destroy_shader_module(module, None);
            created.map(|pipelines| pipelines[0]).map_err(|(_, status)| failed("vkCreateComputePipelines")(status))
        }
    }
}

impl Kernel for Loaded {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let pipelines = self.variants.iter().filter_map(|(_, pipeline)| pipeline.get()?.as_ref().ok());
        // SAFETY: kernels outlive the instances that use them.
        unsafe {
            pipelines.for_each(|&pipeline| self.context.device.destroy_pipeline(pipeline, None));
            self.context.device.destroy_pipeline_cache(self.cache, None);
        }
    }
}
