// The parts that require C++: catching llama.cpp's exceptions and failed assertions, accessing its classes, and
// registering an extra buffer type with the CPU backend. The logic is in Rust, behind `tramline_hooks`.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <thread>

#ifdef __linux__
#include <sys/mman.h>
#endif
#include <vector>

#include "ggml-cpu.h"
#include "gguf.h"
#include "llama-ext.h"
#include "llama-impl.h"
#include "llama-io.h"
#include "llama-kv-cache-iswa.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-model.h"
#include "llama.h"
#include "mtmd.h"
#include "traits.h"

static_assert(LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY == 1, "PARTIAL_STATE in context.rs has this value");

extern "C" {

struct tramline_hooks {
    // Returns an owner and writes the address of its memory, or returns null.
    void * (*allocate_buffer)(size_t size, void ** base);
    void (*release_buffer)(void * owner);
    size_t (*get_packed_size)(const ggml_tensor * tensor);
    bool (*supports_operation)(const ggml_tensor * op);
    // Returns false to fall back to ggml's implementation.
    bool (*compute_operation)(ggml_threadpool * pool, int thread_index, ggml_tensor * op);
    void (*pack_graph_weights)(ggml_cgraph * graph);
};

using tramline_write_callback = void (*)(void * destination, const void * bytes, size_t size);

struct tramline_state_shape {
    size_t recurrent_bytes;
    size_t window_size;
    size_t window_token_bytes;
};

// Each is indexed by location: system memory, then GPU memory.
struct tramline_buffer_sizes {
    size_t weight_bytes[2];
    size_t state_bytes[2];
    size_t compute_bytes[2];
};

struct tramline_projector_usage {
    size_t  bytes[2];
    int32_t max_image_tokens;
    bool    is_non_causal;
};

}

namespace {

tramline_hooks hooks;
ggml_backend_buffer_type buffer_type;

// While a model loads, our buffer holds ggml's layout, so llama.cpp may read the file directly into it.
thread_local bool is_loading = false;
thread_local bool is_guarded = false;
// Whether the guarded call has begun to compute on the CPU, where other threads would wait for this one.
thread_local bool has_computed = false;

// While a projector loads, where to store the first CPU backend that is created, which mtmd does not expose.
thread_local ggml_backend_t * captured_backend = nullptr;

// llama.cpp checks much of a model file only by assertion, and aborts the process when this returns.
void on_assertion(const char * message) {
    // The message begins with a source path on the build machine.
    const std::string text = message;
    const size_t      separator = text.find_last_of("/\\", text.find(": "));
    // CUDA reports every error this way, such as an unsupported GPU architecture. It runs between CPU graph splits.
    const bool is_from_cuda = text.rfind("ggml-cuda", separator) != std::string::npos;
    if (is_guarded && (!has_computed || is_from_cuda)) {
        throw std::runtime_error("a check in llama.cpp failed at " + text.substr(separator + 1));
    }
    fprintf(stderr, "%s\n", message);
}

struct callback_writer : llama_io_write_i {
    tramline_write_callback callback;
    void *                  destination;
    size_t                  written_size = 0;
    std::vector<uint8_t>    staging_buffer;

    callback_writer(tramline_write_callback callback, void * destination) :
        callback(callback), destination(destination) {}

    void write(const void * bytes, size_t size) override {
        callback(destination, bytes, size);
        written_size += size;
    }

    void write_tensor(ggml_tensor * tensor, size_t offset, size_t size) override {
        if (tensor->buffer && ggml_backend_buffer_is_host(tensor->buffer)) {
            GGML_ASSERT(offset + size <= ggml_nbytes(tensor));
            write(static_cast<const uint8_t *>(tensor->data) + offset, size);
        } else {
            staging_buffer.resize(size);
            ggml_backend_tensor_get(tensor, staging_buffer.data(), offset, size);
            write(staging_buffer.data(), size);
        }
    }

    size_t n_bytes() override { return written_size; }
};

struct allocation {
    void * owner;
    void * base;
};

struct kernel_dispatcher : ggml::cpu::extra_buffer_type, ggml::cpu::tensor_traits {
    bool supports_op(ggml_backend_dev_t, const ggml_tensor * op) override { return hooks.supports_operation(op); }

    ggml::cpu::tensor_traits * get_tensor_traits(const ggml_tensor *) override { return this; }

    // The kernels allocate their own scratch memory. ggml still sizes its work buffer, in case of a fallback.
    bool work_size(int, const ggml_tensor *, size_t &) override { return false; }

    bool compute_forward(ggml_compute_params * params, ggml_tensor * op) override {
        has_computed = true;
        return hooks.compute_operation(params->threadpool, params->ith, op);
    }
};

ggml_backend_buffer_t allocate_buffer(ggml_backend_buffer_type_t type, size_t size) {
    void * base  = nullptr;
    void * owner = hooks.allocate_buffer(size, &base);
    if (!owner) {
        return nullptr;
    }
    ggml_backend_buffer_i buffer = {};
    buffer.get_base    = [](ggml_backend_buffer_t self) { return static_cast<allocation *>(self->context)->base; };
    buffer.free_buffer = [](ggml_backend_buffer_t self) {
        hooks.release_buffer(static_cast<allocation *>(self->context)->owner);
        delete static_cast<allocation *>(self->context);
    };
    buffer.set_tensor = [](ggml_backend_buffer_t, ggml_tensor * tensor, const void * data, size_t offset, size_t size) {
        memcpy(static_cast<char *>(tensor->data) + offset, data, size);
    };
    return ggml_backend_buffer_init(type, buffer, new allocation{ owner, base }, size);
}

#ifdef __linux__
constexpr uintptr_t huge_page_size = 2 << 20;

// The huge pages that lie wholly within the buffer, as offsets.
std::pair<size_t, size_t> get_huge_page_range(ggml_backend_buffer_t buffer) {
    const auto base = reinterpret_cast<uintptr_t>(ggml_backend_buffer_get_base(buffer));
    return { GGML_PAD(base, huge_page_size) - base, (base + buffer->size) / huge_page_size * huge_page_size - base };
}

// Discarded anonymous pages read as zero, and take no memory until they are written.
void clear_lazily(ggml_backend_buffer_t buffer, uint8_t value) {
    auto * base             = static_cast<char *>(ggml_backend_buffer_get_base(buffer));
    const auto [start, end] = get_huge_page_range(buffer);
    if (value == 0 && madvise(base + start, end - start, MADV_DONTNEED) == 0) {
        memset(base, 0, start);
        memset(base + end, 0, buffer->size - end);
    } else {
        memset(base, value, buffer->size);
    }
}
#endif

// A KV cache is read with long strides, which huge pages make faster. llama.cpp clears all of it at creation, although
// most requests use a small part.
void tune_large_buffers(ggml_backend_buffer_type_t type) {
#ifdef __linux__
    static const auto allocate = type->iface.alloc_buffer;
    type->iface.alloc_buffer   = [](ggml_backend_buffer_type_t self, size_t size) {
        ggml_backend_buffer_t buffer = allocate(self, size);
        if (buffer && size >= 8 * huge_page_size) {
            const auto [start, end] = get_huge_page_range(buffer);
            madvise(static_cast<char *>(ggml_backend_buffer_get_base(buffer)) + start, end - start, MADV_HUGEPAGE);
            buffer->iface.clear = clear_lazily;
        }
        return buffer;
    };
#endif
}

void install_backend_capture(ggml_backend_dev_t device) {
    static const auto create   = device->iface.init_backend;
    device->iface.init_backend = [](ggml_backend_dev_t self, const char * params) {
        ggml_backend_t backend = create(self, params);
        if (captured_backend && !*captured_backend) {
            *captured_backend = backend;
        }
        return backend;
    };
}

// mtmd keeps its weights in an ordinary buffer, and only its graph shows which of them can be packed.
void install_weight_packing(ggml_backend_t backend) {
    static const auto compute    = backend->iface.graph_compute;
    backend->iface.graph_compute = [](ggml_backend_t self, ggml_cgraph * graph) {
        hooks.pack_graph_weights(graph);
        return compute(self, graph);
    };
}

bool is_gpu(ggml_backend_dev_t device) {
    const auto type = device ? ggml_backend_dev_type(device) : GGML_BACKEND_DEVICE_TYPE_CPU;
    return type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU;
}

template <typename Result, typename Call> Result call_guarded(Result failure_value, Call call) {
    Result result = failure_value;
    is_guarded    = true;
    has_computed  = false;
    try {
        result = call();
    } catch (const std::exception & error) {
        GGML_LOG_ERROR("%s\n", error.what());
    }
    is_guarded = false;
    return result;
}

bool owns_keys(const llama_kv_cache * cache, const ggml_tensor * keys) {
    for (uint32_t layer : cache ? cache->get_layer_ids() : std::vector<uint32_t>()) {
        if (cache->get_k_storage(layer) == keys->view_src) {
            return true;
        }
    }
    return false;
}

llama_memory_i * get_attention_memory(llama_memory_t memory) {
    if (const auto * hybrid = dynamic_cast<const llama_memory_hybrid *>(memory)) {
        return hybrid->get_mem_attn();
    }
    const auto * hybrid = dynamic_cast<const llama_memory_hybrid_iswa *>(memory);
    return hybrid ? hybrid->get_mem_attn() : memory;
}

// Null if the model has no recurrent state of a known type.
llama_memory_recurrent * get_recurrent_memory(llama_memory_t memory) {
    if (const auto * hybrid = dynamic_cast<const llama_memory_hybrid *>(memory)) {
        return hybrid->get_mem_recr();
    }
    const auto * hybrid = dynamic_cast<const llama_memory_hybrid_iswa *>(memory);
    return hybrid ? hybrid->get_mem_recr() : dynamic_cast<llama_memory_recurrent *>(memory);
}

}  // namespace

extern "C" {

// Call once, before any model is loaded.
void tramline_install_kernels(const tramline_hooks * new_hooks) {
    hooks                            = *new_hooks;
    buffer_type.iface.get_name       = [](ggml_backend_buffer_type_t) { return "Tramline"; };
    buffer_type.iface.alloc_buffer   = allocate_buffer;
    buffer_type.iface.get_alignment  = [](ggml_backend_buffer_type_t) -> size_t { return 64; };
    buffer_type.iface.is_host        = [](ggml_backend_buffer_type_t) { return is_loading; };
    buffer_type.iface.get_alloc_size = [](ggml_backend_buffer_type_t, const ggml_tensor * tensor) {
        return hooks.get_packed_size(tensor);
    };
    buffer_type.device  = ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0);
    buffer_type.context = static_cast<ggml::cpu::extra_buffer_type *>(new kernel_dispatcher());
    auto & types        = ggml_backend_cpu_get_extra_buffer_types();
    types.insert(types.begin(), &buffer_type);
    tune_large_buffers(ggml_backend_cpu_buffer_type());
    install_backend_capture(buffer_type.device);
    ggml_set_abort_callback(on_assertion);
}

// One iteration of a spin-wait. A long wait means that another thread has been descheduled, so this one yields.
void tramline_spin() {
    using namespace std::chrono;
    thread_local steady_clock::time_point wait_start, last_call;
    const auto                            now = steady_clock::now();
    if (now - last_call > 5us) {
        wait_start = now;
    } else if (now - wait_start > 30us) {
        std::this_thread::yield();
    }
    last_call = now;
}

bool tramline_is_packed(const ggml_tensor * tensor) {
    const ggml_tensor * owner = tensor->view_src ? tensor->view_src : tensor;
    return (tensor->buffer && tensor->buffer->buft == &buffer_type) || owner->extra == &buffer_type;
}

void tramline_mark_packed(ggml_tensor * tensor) {
    tensor->extra = &buffer_type;
}

llama_model * tramline_load_model(const char * path, llama_model_params params) {
    is_loading   = true;
    auto * model = call_guarded<llama_model *>(nullptr, [&] { return llama_model_load_from_file(path, params); });
    is_loading   = false;
    return model;
}

const ggml_tensor * tramline_get_model_tensor(const llama_model * model, size_t index) {
    return index < model->tensors_by_name.size() ? model->tensors_by_name[index].second : nullptr;
}

llama_context * tramline_create_context(llama_model * model, llama_context_params params) {
    return call_guarded<llama_context *>(nullptr, [&] { return llama_init_from_model(model, params); });
}

tramline_buffer_sizes tramline_get_buffer_sizes(const llama_context * context) {
    tramline_buffer_sizes sizes = {};
    for (const auto & [type, usage] : llama_get_memory_breakdown(context)) {
        const bool location = !ggml_backend_buft_is_host(type) && is_gpu(ggml_backend_buft_get_device(type));
        sizes.weight_bytes[location] += usage.model;
        sizes.state_bytes[location] += usage.context;
        sizes.compute_bytes[location] += usage.compute;
    }
    return sizes;
}

tramline_projector_usage tramline_measure_projector(const char * path, mtmd_context_params params) {
    return call_guarded<tramline_projector_usage>({}, [&] {
        const auto               measured = mtmd_get_memory_usage(path, params);
        tramline_projector_usage usage    = { {}, measured.image_max_tokens, measured.use_non_causal };
        for (const auto & [device, size] : measured.backend_mem_usage) {
            usage.bytes[is_gpu(device)] += size;
        }
        return usage;
    });
}

mtmd_context * tramline_load_projector(const char * path, const llama_model * model, mtmd_context_params params,
                                       bool packs_weights, ggml_backend_t * cpu_backend) {
    captured_backend = cpu_backend;
    auto * context   = call_guarded<mtmd_context *>(nullptr, [&] { return mtmd_init_from_file(path, model, params); });
    captured_backend = nullptr;
    if (context && packs_weights) {
        install_weight_packing(*cpu_backend);
    }
    return context;
}

mtmd_input_chunks * tramline_tokenize_image(const mtmd_context * context, uint32_t width, uint32_t height,
                                            const uint8_t * pixels) {
    return call_guarded<mtmd_input_chunks *>(nullptr, [&] {
        const mtmd::bitmap_ptr  bitmap(mtmd_bitmap_init(width, height, pixels));
        mtmd::input_chunks_ptr  chunks(mtmd_input_chunks_init());
        const mtmd_input_part   part  = { nullptr, bitmap.get() };
        const mtmd_input_part * parts = &part;
        return mtmd_tokenize_from_parts(context, chunks.get(), &parts, 1, false) == 0 ? chunks.release() : nullptr;
    });
}

int32_t tramline_encode_image(mtmd_context * context, const mtmd_input_chunk * chunk) {
    return call_guarded<int32_t>(-1, [&] { return mtmd_encode_chunk(context, chunk); });
}

llama_adapter_lora * tramline_load_adapter(llama_model * model, const char * path) {
    return call_guarded<llama_adapter_lora *>(nullptr, [&] { return llama_adapter_lora_init(model, path); });
}

bool tramline_export_state(llama_context * context, llama_seq_id sequence, tramline_write_callback write,
                           void * destination) {
    // The header that llama_state_seq_set_data expects. This constant is private to llama-context.cpp.
    constexpr uint32_t io_magic = 0xaf143cd8;
    return call_guarded<bool>(false, [&] {
        llama_synchronize(context);
        callback_writer writer(write, destination);
        writer.write(&io_magic, sizeof(io_magic));
        writer.write(&sequence, sizeof(sequence));
        llama_get_memory(context)->state_write(writer, sequence, 0);
        return true;
    });
}

size_t tramline_import_state(llama_context * context, const uint8_t * state, size_t len, llama_seq_id sequence,
                       llama_state_seq_flags flags) {
    return call_guarded<size_t>(0, [&] { return llama_state_seq_set_data_ext(context, state, len, sequence, flags); });
}

int32_t tramline_get_piece(const llama_vocab * vocab, llama_token token, char * text, int32_t capacity) {
    return call_guarded<int32_t>(INT32_MIN, [&] { return llama_token_to_piece(vocab, token, text, capacity, 0, true); });
}

llama_token tramline_get_unknown_token(const llama_vocab * vocab) {
    return vocab->token_unk();
}

uint32_t tramline_get_state_version() {
    return LLAMA_STATE_SEQ_VERSION;
}

gguf_context * tramline_read_gguf(const char * path) {
    return call_guarded<gguf_context *>(nullptr, [&] { return gguf_init_from_file(path, { true, nullptr }); });
}

int32_t tramline_print_value(const gguf_context * gguf, int64_t index, char * text, size_t capacity) {
    return call_guarded<int32_t>(-1, [&] { return snprintf(text, capacity, "%s", gguf_kv_to_str(gguf, index).c_str()); });
}

bool tramline_find_cells(llama_memory_t memory, const ggml_tensor * keys, llama_seq_id sequence, uint32_t * cells,
                         size_t len) {
    memory             = get_attention_memory(memory);
    const auto * cache = dynamic_cast<const llama_kv_cache *>(memory);
    if (const auto * iswa_cache = dynamic_cast<const llama_kv_cache_iswa *>(memory)) {
        cache = owns_keys(iswa_cache->get_base(), keys) ? iswa_cache->get_base() : iswa_cache->get_swa();
    }
    if (!owns_keys(cache, keys)) {
        return false;
    }
    const auto & all_cells = cache->get_cells(sequence);
    const auto & entries   = all_cells.seq_pos_get(sequence);
    if (entries.size() > len) {
        return false;
    }
    // Only cells behind a sliding window are missing, so the others are aligned to the end.
    uint32_t * const first = cells + len - entries.size();
    uint32_t *       end   = first;
    for (const auto & [position, cell] : entries) {
        if (cell >= keys->ne[1]) {
            return false;
        }
        *end++ = cell;
    }
    // Under M-RoPE, the tokens of an image share a position.
    const auto is_earlier = [&](uint32_t left, uint32_t right) {
        const auto & left_2d = all_cells.ext_get(left);
        return all_cells.ext_get(right).is_2d_gt(left_2d.x, left_2d.y);
    };
    for (uint32_t * run = first; run < end;) {
        const auto has_other_position = [&](uint32_t cell) { return all_cells.pos_get(cell) != all_cells.pos_get(*run); };
        uint32_t * run_end            = std::find_if(run + 1, end, has_other_position);
        std::sort(run, run_end, is_earlier);
        run = run_end;
    }
    return true;
}

tramline_state_shape tramline_get_state_shape(const llama_model * model, ggml_type keys, ggml_type values) {
    return call_guarded<tramline_state_shape>({}, [&] {
        const llama_hparams & hparams = model->hparams;
        const auto get_row_size = [](ggml_type type, size_t count) { return count * ggml_type_size(type) / ggml_blck_size(type); };
        tramline_state_shape shape = {};
        shape.window_size          = hparams.swa_type == LLAMA_SWA_TYPE_NONE ? 0 : llama_model_n_swa(model);
        for (uint32_t layer = 0; layer < hparams.n_layer(); layer++) {
            if (llama_model_is_recurrent(model) || (llama_model_is_hybrid(model) && hparams.is_recr(layer))) {
                shape.recurrent_bytes += sizeof(float) * (size_t(hparams.n_embd_r()) + hparams.n_embd_s());
            } else if (shape.window_size > 0 && hparams.is_swa(layer) && hparams.has_kv(layer)) {
                shape.window_token_bytes +=
                    get_row_size(keys, hparams.n_embd_k_gqa(layer)) + get_row_size(values, hparams.n_embd_v_gqa(layer));
            }
        }
        return shape;
    });
}

const ggml_tensor * tramline_get_state_tensor(llama_memory_t memory, size_t index) {
    if (const auto * state = get_recurrent_memory(memory)) {
        for (const auto * tensors : { &state->r_l, &state->s_l, &state->p_l }) {
            for (const ggml_tensor * tensor : *tensors) {
                if (tensor && !ggml_is_empty(tensor) && index-- == 0) {
                    return tensor;
                }
            }
        }
    }
    return nullptr;
}

uint32_t tramline_get_snapshot_count(llama_memory_t memory) {
    const auto * state = get_recurrent_memory(memory);
    return state ? state->n_rs_seq : 0;
}

int32_t tramline_get_state_row(llama_memory_t memory, llama_seq_id sequence) {
    const auto * state = get_recurrent_memory(memory);
    return state ? state->cells[sequence].tail : -1;
}

// llama_memory_seq_rm can do this only once between two forward passes, and only backwards.
void tramline_seek_state(llama_memory_t memory, llama_seq_id sequence, llama_pos position, uint32_t snapshot) {
    auto * state                                  = get_recurrent_memory(memory);
    state->cells[state->cells[sequence].tail].pos = position;
    state->set_rs_idx(sequence, snapshot);
}

void tramline_swap_state_ids(llama_memory_t memory, llama_seq_id first, llama_seq_id second) {
    auto * state = get_recurrent_memory(memory);
    std::swap(state->cells[first].tail, state->cells[second].tail);
    std::swap(state->rs_idx[first], state->rs_idx[second]);
    for (llama_seq_id sequence : { first, second }) {
        if (state->cells[sequence].tail >= 0) {
            state->cells[state->cells[sequence].tail].seq_id = { sequence };
        }
    }
}

void tramline_trim_window(llama_memory_t memory, llama_seq_id sequence, llama_pos window_size) {
    if (const auto * iswa_cache = dynamic_cast<const llama_kv_cache_iswa *>(get_attention_memory(memory))) {
        iswa_cache->get_swa()->seq_rm(sequence, 0, std::max(0, iswa_cache->seq_pos_max(sequence) + 1 - window_size));
    }
}

int32_t tramline_decode(llama_context * context, llama_batch batch) {
    return call_guarded<int32_t>(-1, [&] { return llama_decode(context, batch); });
}

// llama.cpp matches user-defined tokens even without `parse_special`, unless they are also control tokens. Their pieces
// are already cached, so nothing else changes.
void tramline_disable_token_matching(const llama_vocab * vocab, llama_token token) {
    auto & data = const_cast<llama_vocab::token_data &>(vocab->get_token_data(token));
    data.attr   = static_cast<llama_token_attr>(data.attr | LLAMA_TOKEN_ATTR_CONTROL);
}

int32_t tramline_tokenize(const llama_vocab * vocab, const char * text, int32_t len, llama_token * tokens, int32_t capacity) {
    return call_guarded<int32_t>(INT32_MIN, [&] { return llama_tokenize(vocab, text, len, tokens, capacity, false, false); });
}

}
