/* Runs a grid. A warp runs until it reaches a barrier, and only then does the next one start, so a missing barrier
   shows. The lanes of a warp that are at the lowest instruction run together. */

#include "machine.h"

enum { THREAD_INDEX, LANE_INDEX, PROGRAM_INDEX, GRID_SIZE = PROGRAM_INDEX + 3 }; /* parser.SPECIAL_REGISTERS */
enum { MOST_WARPS = 32, MOST_BRANCHES = 1 << 24 };

typedef struct {
    Register *registers;
    s32 next[LANES];
    u32 alive;
    u64 branches;
} Warp;

void write_lanes(u64 *target, const u64 *values, u32 lanes) {
    EACH_LANE if (lanes >> lane & 1) target[lane] = values[lane];
}

static int is_inside(Machine *m, u64 address, u64 width) {
    if (m->recent.start <= address && address <= m->recent.end && width <= m->recent.end - address) return 1;
    u64 low = 0, high = m->span_count;
    while (low < high) {
        u64 middle = (low + high) / 2;
        if (m->spans[middle].start <= address) low = middle + 1;
        else high = middle;
    }
    if (low) m->recent = m->spans[low - 1];
    return low && address <= m->recent.end && width <= m->recent.end - address;
}

static u8 *checked(Machine *m, u64 address, u64 width, int inside, u8 *pointer) {
    if (inside && !(address & (width - 1))) return pointer;
    if (!m->fault) m->fault = inside ? MISALIGNED : OUT_OF_BOUNDS, m->fault_address = address;
    return (u8 *)m->nowhere;
}

void point_global(Machine *m, const u64 *base, s64 offset, u64 width, u32 lanes) {
    EACH_LANE {
        u64 address = base[lane] + offset;
        m->at[lane] = lanes >> lane & 1 ? checked(m, address, width, is_inside(m, address, width), (u8 *)address)
                                        : (u8 *)m->nowhere;
    }
}

void point_shared(Machine *m, const u64 *base, s64 offset, u64 width, u32 lanes) {
    EACH_LANE {
        u64 address = (u32)(base[lane] + offset);
        m->at[lane] = lanes >> lane & 1
                          ? checked(m, address, width, address + width <= m->shared_bytes, m->shared + address)
                          : (u8 *)m->nowhere;
    }
}

void point_param(Machine *m, const u64 *base, s64 offset, u64 width, u32 lanes) {
    EACH_LANE m->at[lane] = (u8 *)m->parameters + base[0] + offset;
}

static u32 lanes_at(const Warp *warp, s32 position) {
    u32 lanes = 0;
    EACH_LANE lanes |= (u32)(warp->next[lane] == position) << lane;
    return lanes & warp->alive;
}

static s32 lowest_position(const Warp *warp, u32 lanes) {
    s32 lowest = 0x7fffffff;
    EACH_LANE if (lanes >> lane & 1 && warp->next[lane] < lowest) lowest = warp->next[lane];
    return lowest;
}

static void move(Warp *warp, u32 lanes, s32 position) { EACH_LANE if (lanes >> lane & 1) warp->next[lane] = position; }

static u32 guarded(const Warp *warp, const Instruction *instruction) {
    u32 lanes = 0;
    EACH_LANE lanes |= (u32)(warp->registers[instruction->guard][lane] & 1) << lane;
    return instruction->negated ? ~lanes : lanes;
}

/* Until a barrier, its end or a fault. */
static void run_warp(Machine *m, const Instruction *code, Warp *warp) {
    u32 waiting = 0; /* lanes at an instruction that needs the whole warp */
    while (warp->alive) {
        if (waiting == warp->alive) {
            m->fault = DIVERGENT;
            return;
        }
        s32 position = lowest_position(warp, warp->alive & ~waiting);
        u32 together = lanes_at(warp, position);
        s32 others = lowest_position(warp, warp->alive & ~together & ~waiting);
        for (;; position++) {
            const Instruction *instruction = code + position;
            enum Flow flow = instruction->flow;
            m->fault_instruction = position;
            if (position == others || (together != warp->alive && (flow == WHOLE_WARP || flow == BARRIER))) {
                move(warp, together, position);
                if (position != others) waiting = lanes_at(warp, position) == warp->alive ? 0 : waiting | together;
                break;
            }
            m->executed++;
            u32 lanes = instruction->guard < 0 ? together : together & guarded(warp, instruction);
            if (!lanes) continue;
            if (flow == PLAIN || flow == WHOLE_WARP) {
                if (flow == WHOLE_WARP && lanes != ALL_LANES) m->fault = DIVERGENT;
                else instruction->run(m, warp->registers, instruction->operands, lanes);
                if (m->fault) return;
                continue;
            }
            move(warp, together, position + 1);
            if (flow == BRANCH) move(warp, lanes, instruction->target);
            if (flow == RETURN) warp->alive &= ~lanes, waiting = 0;
            if (flow == BARRIER && lanes != together) m->fault = DIVERGENT;
            if (++warp->branches > MOST_BRANCHES) m->fault = ENDLESS;
            if (m->fault || flow == BARRIER) return;
            break;
        }
    }
}

static void run_program(Machine *m, const Instruction *code, Warp *warps, int count) {
    __builtin_memset(m->shared, 0xcd, m->shared_bytes);
    do {
        /* Odd programs take their warps backwards, so that a race shows whichever warp should have been first. */
        for (int i = 0; i < count && !m->fault; i++) run_warp(m, code, &warps[m->fault_program % 2 ? count - 1 - i : i]);
        for (int i = 1; i < count && !m->fault; i++)
            if (lowest_position(&warps[i], warps[i].alive) != lowest_position(warps, warps->alive)) m->fault = DIVERGENT;
    } while (warps->alive && !m->fault);
}

void run_grid(Machine *m, const Instruction *code, Register *registers, int register_count, int warp_count,
              const u32 grid[3]) {
    Warp warps[MOST_WARPS];
    for (u64 program = 0; program < (u64)grid[0] * grid[1] * grid[2] && !m->fault; program++) {
        u64 index[3] = {program % grid[0], program / grid[0] % grid[1], program / grid[0] / grid[1]};
        for (int i = 0; i < warp_count; i++) {
            Register *own = registers + i * register_count;
            warps[i] = (Warp){.registers = own, .alive = ALL_LANES};
            EACH_LANE own[THREAD_INDEX][lane] = i * LANES + lane, own[LANE_INDEX][lane] = lane;
            for (int axis = 0; axis < 3; axis++)
                EACH_LANE own[PROGRAM_INDEX + axis][lane] = index[axis], own[GRID_SIZE + axis][lane] = grid[axis];
        }
        m->fault_program = program;
        run_program(m, code, warps, warp_count);
    }
}
