fn main() {
    #[cfg(feature = "node")]
    napi_build::setup();
    #[cfg(feature = "mobile")]
    {
        println!("cargo:rerun-if-changed=src/mobile.rs");
        cxx_build::bridge("src/mobile.rs").std("c++17").compile("tramline_bridge");
    }
    #[cfg(feature = "llama")]
    {
        let cmake = llama::CMakeCache::read();
        llama::build_shim(&cmake);
        llama::link_gpu(&cmake);
    }
}

#[cfg(feature = "llama")]
mod llama {
    use std::path::Path;

    /// How llama-cpp-sys-2 built llama.cpp.
    pub struct CMakeCache(String);

    impl CMakeCache {
        pub fn read() -> Self {
            let root = std::env::var("DEP_LLAMA_ROOT").expect("llama-cpp-sys-2 sets DEP_LLAMA_ROOT");
            Self(
                std::fs::read_to_string(Path::new(&root).join("build/CMakeCache.txt"))
                    .expect("CMakeCache.txt is readable"),
            )
        }

        fn get(&self, name: &str) -> Option<&str> {
            self.0.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.split_once('=')?.1))
        }

        fn get_path(&self, name: &str) -> &Path {
            Path::new(self.get(name).unwrap_or_else(|| panic!("CMakeCache.txt has no variable {name}")))
        }
    }

    /// The shim needs ggml's private headers, so it is compiled against the source that llama-cpp-sys-2 built.
    pub fn build_shim(cmake: &CMakeCache) {
        let source = cmake.get_path("CMAKE_HOME_DIRECTORY");
        let include_directories = ["include", "src", "ggml/include", "ggml/src", "ggml/src/ggml-cpu", "tools/mtmd"];
        println!("cargo:rerun-if-changed=src/llama/shim.cpp");
        cc::Build::new()
            .cpp(true)
            // llama-cpp-sys-2 links it, statically or not.
            .cpp_link_stdlib(None)
            .std("c++17")
            .warnings(false)
            .includes(include_directories.map(|directory| source.join(directory)))
            .file("src/llama/shim.cpp")
            .compile("tramline_shim");
    }

    pub fn link_gpu(cmake: &CMakeCache) {
        let is_enabled = |name: &&str| cmake.get(&format!("GGML_{}", name.to_uppercase())) == Some("ON");
        let backend = ["CUDA", "Vulkan", "Metal"].into_iter().find(is_enabled).unwrap_or_default();
        println!("cargo:rustc-env=TRAMLINE_GPU_BACKEND={backend}");

        // The `cuda` feature of llama-cpp-sys-2 would copy cuBLAS, hundreds of megabytes, into the addon.
        if backend == "CUDA" {
            // Link arguments come last. The linker drops a library that precedes the objects that reference it.
            for library in ["cudart", "cublas", "cuda_driver"] {
                println!("cargo:rustc-link-arg={}", cmake.get_path(&format!("CUDA_{library}_LIBRARY")).display());
            }
        }
    }
}
