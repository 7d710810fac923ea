// Included first in ggml's C files. Without OpenMP, its threads wait for each other by spinning without end. If the
// one they wait for has lost its core, each wait lasts a whole time slice. This sends the spinning through shim.cpp.
#pragma once

void tramline_spin(void);

// ggml defines the function with `void` and calls it with nothing, which tells the two apart.
#define ggml_thread_cpu_relax(parameters) TRAMLINE_RELAX_##parameters
#define TRAMLINE_RELAX_void               ggml_pause(void)
#define TRAMLINE_RELAX_                   (ggml_pause(), tramline_spin())
