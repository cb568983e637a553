//! The numbers of the host, compute and copy classes, by their names in NVIDIA's headers. The tests look each one up.

/// The highest and the lowest bit of a field.
#[derive(Clone, Copy)]
pub(super) struct Field(pub u32, pub u32);

impl Field {
    pub const fn of(self, value: u32) -> u32 {
        value << self.1
    }

    pub const fn width(self) -> u32 {
        self.0 + 1 - self.1
    }

    /// The field of this position in an array whose elements are `stride` bits apart.
    pub const fn nth(self, position: u32, stride: u32) -> Self {
        Self(self.0 + position * stride, self.1 + position * stride)
    }
}

pub(super) const AMPERE_COMPUTE_A: u32 = 0xc6c0;
pub(super) const AMPERE_COMPUTE_B: u32 = 0xc7c0;
pub(super) const ADA_COMPUTE_A: u32 = 0xc9c0;
pub(super) const AMPERE_DMA_COPY_A: u32 = 0xc6b5;
pub(super) const AMPERE_DMA_COPY_B: u32 = 0xc7b5;

pub(super) const NVC56F_GP_ENTRY1_LENGTH: Field = Field(30, 10);
pub(super) const NVC56F_DMA_INCR_ADDRESS: Field = Field(11, 0);
pub(super) const NVC56F_DMA_INCR_SUBCHANNEL: Field = Field(15, 13);
pub(super) const NVC56F_DMA_INCR_COUNT: Field = Field(28, 16);
pub(super) const NVC56F_DMA_INCR_OPCODE: Field = Field(31, 29);
pub(super) const NVC56F_DMA_INCR_OPCODE_VALUE: u32 = 0x1;
pub(super) const NVC56F_SET_OBJECT: u32 = 0x0;
pub(super) const NVC56F_WFI: u32 = 0x78;
pub(super) const NVC56F_SEM_ADDR_LO: u32 = 0x5c;
pub(super) const NVC56F_SEM_EXECUTE_OPERATION: Field = Field(2, 0);
pub(super) const NVC56F_SEM_EXECUTE_OPERATION_RELEASE: u32 = 0x1;
pub(super) const NVC56F_SEM_EXECUTE_OPERATION_ACQ_STRICT_GEQ: u32 = 0x2;
pub(super) const NVC56F_SEM_EXECUTE_ACQUIRE_SWITCH_TSG: Field = Field(12, 12);
pub(super) const NVC56F_SEM_EXECUTE_RELEASE_WFI: Field = Field(20, 20);
pub(super) const NVC56F_SEM_EXECUTE_PAYLOAD_SIZE: Field = Field(24, 24);
pub(super) const NVC56F_SEM_EXECUTE_PAYLOAD_SIZE_64BIT: u32 = 0x1;
pub(super) const NVC56F_SEM_EXECUTE_RELEASE_TIMESTAMP: Field = Field(25, 25);

pub(super) const NVC6B5_OFFSET_IN_UPPER: u32 = 0x400;
pub(super) const NVC6B5_LINE_LENGTH_IN: u32 = 0x418;
pub(super) const NVC6B5_LAUNCH_DMA: u32 = 0x300;
pub(super) const NVC6B5_LAUNCH_DMA_DATA_TRANSFER_TYPE: Field = Field(1, 0);
pub(super) const NVC6B5_LAUNCH_DMA_DATA_TRANSFER_TYPE_PIPELINED: u32 = 0x1;
pub(super) const NVC6B5_LAUNCH_DMA_FLUSH_ENABLE: Field = Field(2, 2);
pub(super) const NVC6B5_LAUNCH_DMA_SRC_MEMORY_LAYOUT: Field = Field(7, 7);
pub(super) const NVC6B5_LAUNCH_DMA_SRC_MEMORY_LAYOUT_PITCH: u32 = 0x1;
pub(super) const NVC6B5_LAUNCH_DMA_DST_MEMORY_LAYOUT: Field = Field(8, 8);
pub(super) const NVC6B5_LAUNCH_DMA_DST_MEMORY_LAYOUT_PITCH: u32 = 0x1;

pub(super) const NVC6C0_WAIT_FOR_IDLE: u32 = 0x110;
pub(super) const NVC6C0_SET_SHADER_SHARED_MEMORY_WINDOW_A: u32 = 0x2a0;
pub(super) const NVC6C0_SET_SHADER_LOCAL_MEMORY_WINDOW_A: u32 = 0x7b0;
pub(super) const NVC6C0_SET_SHADER_LOCAL_MEMORY_A: u32 = 0x790;
pub(super) const NVC6C0_SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_A: u32 = 0x2e4;
pub(super) const NVC6C0_INVALIDATE_SHADER_CACHES_NO_WFI: u32 = 0x1698;
pub(super) const NVC6C0_INVALIDATE_SHADER_CACHES_NO_WFI_INSTRUCTION: Field = Field(0, 0);
pub(super) const NVC6C0_INVALIDATE_SHADER_CACHES_NO_WFI_GLOBAL_DATA: Field = Field(4, 4);
pub(super) const NVC6C0_INVALIDATE_SHADER_CACHES_NO_WFI_CONSTANT: Field = Field(12, 12);
pub(super) const NVC6C0_SEND_PCAS_A: u32 = 0x2b4;
pub(super) const NVC6C0_SEND_SIGNALING_PCAS2_B: u32 = 0x2c0;
pub(super) const NVC6C0_SEND_SIGNALING_PCAS2_B_PCAS_ACTION_NOP: u32 = 0x0;
pub(super) const NVC6C0_SEND_SIGNALING_PCAS2_B_PCAS_ACTION_INVALIDATE_COPY_SCHEDULE: u32 = 0x3;

pub(super) const NVC6C0_QMDV03_00_QMD_GROUP_ID: Field = Field(133, 128);
pub(super) const NVC6C0_QMDV03_00_SM_GLOBAL_CACHING_ENABLE: Field = Field(134, 134);
pub(super) const NVC6C0_QMDV03_00_INVALIDATE_TEXTURE_DATA_CACHE: Field = Field(188, 188);
pub(super) const NVC6C0_QMDV03_00_INVALIDATE_SHADER_DATA_CACHE: Field = Field(189, 189);
pub(super) const NVC6C0_QMDV03_00_CWD_MEMBAR_TYPE: Field = Field(369, 368);
pub(super) const NVC6C0_QMDV03_00_CWD_MEMBAR_TYPE_L1_SYSMEMBAR: u32 = 0x1;
pub(super) const NVC6C0_QMDV03_00_API_VISIBLE_CALL_LIMIT: Field = Field(378, 378);
pub(super) const NVC6C0_QMDV03_00_API_VISIBLE_CALL_LIMIT_NO_CHECK: u32 = 0x1;
pub(super) const NVC6C0_QMDV03_00_CTA_RASTER_WIDTH: Field = Field(415, 384);
pub(super) const NVC6C0_QMDV03_00_CTA_RASTER_HEIGHT: Field = Field(431, 416);
pub(super) const NVC6C0_QMDV03_00_CTA_RASTER_DEPTH: Field = Field(463, 448);
pub(super) const NVC6C0_QMDV03_00_SHARED_MEMORY_SIZE: Field = Field(561, 544);
pub(super) const NVC6C0_QMDV03_00_MIN_SM_CONFIG_SHARED_MEM_SIZE: Field = Field(567, 562);
pub(super) const NVC6C0_QMDV03_00_MAX_SM_CONFIG_SHARED_MEM_SIZE: Field = Field(574, 569);
pub(super) const NVC6C0_QMDV03_00_QMD_MAJOR_VERSION: Field = Field(583, 580);
pub(super) const NVC6C0_QMDV03_00_CTA_THREAD_DIMENSION0: Field = Field(607, 592);
pub(super) const NVC6C0_QMDV03_00_CTA_THREAD_DIMENSION1: Field = Field(623, 608);
pub(super) const NVC6C0_QMDV03_00_CTA_THREAD_DIMENSION2: Field = Field(639, 624);
pub(super) const NVC6C0_QMDV03_00_CONSTANT_BUFFER_VALID: Field = Field(640, 640);
pub(super) const NVC6C0_QMDV03_00_REGISTER_COUNT_V: Field = Field(656, 648);
pub(super) const NVC6C0_QMDV03_00_TARGET_SM_CONFIG_SHARED_MEM_SIZE: Field = Field(662, 657);
pub(super) const NVC6C0_QMDV03_00_BARRIER_COUNT: Field = Field(767, 763);
pub(super) const NVC6C0_QMDV03_00_CONSTANT_BUFFER_ADDR_LOWER: Field = Field(1055, 1024);
pub(super) const NVC6C0_QMDV03_00_CONSTANT_BUFFER_ADDR_UPPER: Field = Field(1072, 1056);
pub(super) const NVC6C0_QMDV03_00_CONSTANT_BUFFER_INVALIDATE: Field = Field(1074, 1074);
pub(super) const NVC6C0_QMDV03_00_CONSTANT_BUFFER_SIZE_SHIFTED4: Field = Field(1087, 1075);
pub(super) const NVC6C0_QMDV03_00_PROGRAM_ADDRESS_LOWER: Field = Field(1567, 1536);
pub(super) const NVC6C0_QMDV03_00_PROGRAM_ADDRESS_UPPER: Field = Field(1584, 1568);
pub(super) const NVC6C0_QMDV03_00_SHADER_LOCAL_MEMORY_HIGH_SIZE: Field = Field(1623, 1600);
pub(super) const NVC6C0_QMDV03_00_SASS_VERSION: Field = Field(1663, 1656);
