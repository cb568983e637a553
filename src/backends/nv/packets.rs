//! Methods and their operands, as a push buffer holds them.

use super::classes::*;

const COMPUTE: u32 = 1;
const COPY: u32 = 4;

/// The header of a run of methods from this one on, without their number.
const fn method(subchannel: u32, offset: u32) -> u32 {
    NVC56F_DMA_INCR_OPCODE.of(NVC56F_DMA_INCR_OPCODE_VALUE)
        | NVC56F_DMA_INCR_SUBCHANNEL.of(subchannel)
        | NVC56F_DMA_INCR_ADDRESS.of(offset / 4)
}

pub(super) const fn header(method: u32, operands: u32) -> u32 {
    method | NVC56F_DMA_INCR_COUNT.of(operands)
}

/// The upper half of the GPFIFO entry for a push buffer of this size. Its address fills the low 40 bits.
pub(super) const fn entry_length(bytes: u64) -> u64 {
    (NVC56F_GP_ENTRY1_LENGTH.of((bytes / 4) as u32) as u64) << 32
}

const WIDE: u32 = NVC56F_SEM_EXECUTE_PAYLOAD_SIZE.of(NVC56F_SEM_EXECUTE_PAYLOAD_SIZE_64BIT);

/// Each is also a function with no arguments in the queue rules.
macro_rules! words {
    ($($name:ident = $value:expr;)*) => {
        $(pub(super) const $name: u32 = $value;)*
        pub(super) const NAMED: &[(&str, u32)] = &[$((stringify!($name), $name),)*];
    };
}

words! {
    WFI = method(0, NVC56F_WFI);
    SEMAPHORE = method(0, NVC56F_SEM_ADDR_LO);
    ACQUIRE = WIDE
        | NVC56F_SEM_EXECUTE_OPERATION.of(NVC56F_SEM_EXECUTE_OPERATION_ACQ_STRICT_GEQ)
        | NVC56F_SEM_EXECUTE_ACQUIRE_SWITCH_TSG.of(1);
    RELEASE = WIDE
        | NVC56F_SEM_EXECUTE_OPERATION.of(NVC56F_SEM_EXECUTE_OPERATION_RELEASE)
        | NVC56F_SEM_EXECUTE_RELEASE_WFI.of(1);
    RELEASE_WITH_TIME = RELEASE | NVC56F_SEM_EXECUTE_RELEASE_TIMESTAMP.of(1);

    SET_COPY_CLASS = method(COPY, NVC56F_SET_OBJECT);
    OFFSETS = method(COPY, NVC6B5_OFFSET_IN_UPPER);
    LINE_LENGTH = method(COPY, NVC6B5_LINE_LENGTH_IN);
    LAUNCH_DMA = method(COPY, NVC6B5_LAUNCH_DMA);
    ONE_LINE = NVC6B5_LAUNCH_DMA_DATA_TRANSFER_TYPE.of(NVC6B5_LAUNCH_DMA_DATA_TRANSFER_TYPE_PIPELINED)
        | NVC6B5_LAUNCH_DMA_FLUSH_ENABLE.of(1)
        | NVC6B5_LAUNCH_DMA_SRC_MEMORY_LAYOUT.of(NVC6B5_LAUNCH_DMA_SRC_MEMORY_LAYOUT_PITCH)
        | NVC6B5_LAUNCH_DMA_DST_MEMORY_LAYOUT.of(NVC6B5_LAUNCH_DMA_DST_MEMORY_LAYOUT_PITCH);

    SET_COMPUTE_CLASS = method(COMPUTE, NVC56F_SET_OBJECT);
    WAIT_FOR_IDLE = method(COMPUTE, NVC6C0_WAIT_FOR_IDLE);
    SHARED_WINDOW = method(COMPUTE, NVC6C0_SET_SHADER_SHARED_MEMORY_WINDOW_A);
    LOCAL_WINDOW = method(COMPUTE, NVC6C0_SET_SHADER_LOCAL_MEMORY_WINDOW_A);
    LOCAL_MEMORY = method(COMPUTE, NVC6C0_SET_SHADER_LOCAL_MEMORY_A);
    LOCAL_MEMORY_SIZE = method(COMPUTE, NVC6C0_SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_A);
    INVALIDATE_CACHES = method(COMPUTE, NVC6C0_INVALIDATE_SHADER_CACHES_NO_WFI);
    ALL_CACHES = NVC6C0_INVALIDATE_SHADER_CACHES_NO_WFI_INSTRUCTION.of(1)
        | NVC6C0_INVALIDATE_SHADER_CACHES_NO_WFI_GLOBAL_DATA.of(1)
        | NVC6C0_INVALIDATE_SHADER_CACHES_NO_WFI_CONSTANT.of(1);
    SEND_PCAS = method(COMPUTE, NVC6C0_SEND_PCAS_A);
    PCAS_ACTION = method(COMPUTE, NVC6C0_SEND_SIGNALING_PCAS2_B);
    SCHEDULE = NVC6C0_SEND_SIGNALING_PCAS2_B_PCAS_ACTION_INVALIDATE_COPY_SCHEDULE;
    SKIP = NVC6C0_SEND_SIGNALING_PCAS2_B_PCAS_ACTION_NOP;
}
