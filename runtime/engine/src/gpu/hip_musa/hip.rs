//! What is particular to AMD's HIP.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use super::api::{Function, Handle, Library, Naming, Status, Version};
use super::{Vendor, call};
use crate::gpu::driver::DriverResult;

/// The marks in a launch's `extra` list, before a buffer of arguments, before its size, and at the end.
const EXTRA_MARKS: [usize; 3] = [1, 2, 3];

/// More than any release's `hipDeviceProp_t`.
const PROPERTIES_BYTES: usize = 16 << 10;

/// The properties start with the GPU's name, and have its target id somewhere after that.
const NAME_BYTES: usize = 256;

pub struct Hip {
    library: Library,
    architecture: String,
    ordinal: c_int,
    error_text: Function<unsafe extern "C" fn(Status) -> *const c_char>,
    set_device: Function<unsafe extern "C" fn(c_int) -> Status>,
    properties: Function<unsafe extern "C" fn(*mut u8, c_int) -> Status>,
}

impl Hip {
    /// For a GPU that runs code with this target id.
    pub fn new(architecture: &str) -> DriverResult<Self> {
        let root = std::env::var("ROCM_PATH").unwrap_or_else(|_| "/opt/rocm".to_owned());
        let mut names = ["", ".7", ".6", ".5"].map(|version| format!("libamdhip64.so{version}")).to_vec();
        names.push(format!("{root}/lib/libamdhip64.so"));
        let library = Library::open(&names)
            .map_err(|reason| format!("ROCm is not installed, or not on the library path ({reason})"))?;
        // SAFETY: each field has the type of its function.
        unsafe {
            Ok(Self {
                library,
                architecture: architecture.to_owned(),
                ordinal: 0,
                error_text: library.function("hipGetErrorString")?,
                set_device: library.function("hipSetDevice")?,
                properties: (library.function("hipGetDevicePropertiesR0600"))
                    .or_else(|_| library.function("hipGetDeviceProperties"))?,
            })
        }
    }

    /// The layout of the properties differs between releases, so this searches them.
    fn target_id(&self) -> DriverResult<String> {
        let mut properties = vec![0u64; PROPERTIES_BYTES / 8];
        // SAFETY: the buffer is aligned, and larger than the structure.
        unsafe { call!(self, self.properties, properties.as_mut_ptr().cast(), self.ordinal) }?;
        let bytes: Vec<u8> = properties.iter().flat_map(|word| word.to_ne_bytes()).skip(NAME_BYTES).collect();
        // Before the id may come a UUID in hexadecimal, which has neither g nor x.
        let start = bytes.windows(3).position(|text| text == b"gfx");
        let id = start.and_then(|start| CStr::from_bytes_until_nul(&bytes[start..]).ok());
        Ok(id.ok_or("the driver does not name the GPU's architecture")?.to_string_lossy().into_owned())
    }
}

impl Vendor for Hip {
    const NAME: &str = "ROCm";
    const NAMING: Naming = Naming::Hip;

    fn library(&self) -> Library {
        self.library
    }

    fn error_text(&self, status: Status) -> *const c_char {
        // SAFETY: it takes any status.
        unsafe { (self.error_text.pointer)(status) }
    }

    fn version(&self) -> Option<String> {
        let (calls, mut version) = (Version::find(self.library, Naming::Hip).ok()?, 0);
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self, calls.of_runtime, &mut version) }.ok()?;
        Some(format!("HIP {}.{}", version / 10_000_000, version / 100_000 % 100))
    }

    fn attach(&mut self, ordinal: c_int, _device: c_int) -> DriverResult<Option<String>> {
        self.ordinal = ordinal;
        let id = self.target_id()?;
        // Code runs on its processor, where the GPU has every setting that the code fixes.
        let runs = self.architecture.split(':').all(|wanted| id.split(':').any(|part| part == wanted));
        Ok((!runs).then(|| format!("rocm:{id}")))
    }

    fn enter(&self) -> DriverResult {
        // SAFETY: the driver checks the ordinal.
        unsafe { call!(self, self.set_device, self.ordinal) }
    }

    /// Older releases ignore a list of parameters, and all of them take a buffer.
    fn pass_arguments(
        &mut self,
        arguments: &[u64],
        launch: impl FnOnce(*mut Handle, *mut Handle) -> Status,
    ) -> Status {
        let mut bytes = size_of_val(arguments);
        let [buffer, size, end] = EXTRA_MARKS.map(ptr::without_provenance_mut);
        let mut extra = [buffer, arguments.as_ptr().cast_mut().cast(), size, (&raw mut bytes).cast(), end];
        launch(ptr::null_mut(), extra.as_mut_ptr())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::path::Path;
    use std::process::{Command, Stdio};

    use super::super::api::HIP_SIGNATURES;
    use super::super::graphs::CAPTURE_THREAD_LOCAL;
    use super::super::{EVENT_WITHOUT_TIMING, PORTABLE};
    use super::*;

    /// A C++ compiler compares sizes and constants with those of an installed ROCm.
    #[test]
    #[ignore = "needs HIP's headers; .ci/run installs them and runs it"]
    fn bindings_match_the_installed_headers() {
        let root = std::env::var("ROCM_PATH").unwrap_or_else(|_| "/opt/rocm".to_owned());
        let folders = [format!("{root}/include"), "/usr/include".to_owned()];
        let folder = folders.iter().find(|folder| Path::new(folder).join("hip/hip_runtime_api.h").exists());
        let folder = folder.expect("HIP's headers are installed, as by the package libamdhip64-dev");
        let mut source = format!(
            "#include <stddef.h>
             #include <string_view>
             #include <hip/hip_runtime_api.h>
             #define QUOTE(text) #text
             #define TEXT(macro) QUOTE(macro)
             constexpr bool says(std::string_view text, const char *part) {{ return text.find(part) != text.npos; }}
             template <size_t... Sizes> struct Takes {{}};
             template <class... P> Takes<sizeof(P)...> parameters(hipError_t (*)(P...));
             const char *(*error_text)(hipError_t) = hipGetErrorString;
             static_assert(sizeof(hipError_t) == 4 && hipSuccess == 0);
             static_assert(hipHostMallocPortable == {PORTABLE} && hipEventDisableTiming == {EVENT_WITHOUT_TIMING});
             static_assert(hipStreamCaptureModeThreadLocal == {CAPTURE_THREAD_LOCAL});
             static_assert(sizeof(hipDeviceProp_t) < {PROPERTIES_BYTES} && alignof(hipDeviceProp_t) <= 8);
             static_assert(offsetof(hipDeviceProp_t, name) == 0 && sizeof(hipDeviceProp_t::name) == {NAME_BYTES});
             static_assert(offsetof(hipDeviceProp_t, gcnArchName) > {NAME_BYTES});\n"
        );
        for (mark, value) in ["BUFFER_POINTER", "BUFFER_SIZE", "END"].into_iter().zip(EXTRA_MARKS) {
            // A pointer made of an integer is no constant, so this reads the macro's text.
            source += &format!("static_assert(says(TEXT(HIP_LAUNCH_PARAM_{mark}), \"0x0{value})\"));\n");
        }
        let own: [(&str, &[usize]); 2] = [("hipSetDevice", &[4]), ("hipGetDeviceProperties", &[8, 4])];
        for (index, (name, sizes)) in HIP_SIGNATURES.iter().chain(&own).enumerate() {
            let sizes = format!("{sizes:?}").replace('[', "<").replace(']', ">");
            // C++ has templates of these two beside the C functions.
            let function = match *name {
                "hipMalloc" => "static_cast<hipError_t (*)(void **, size_t)>(hipMalloc)",
                "hipHostMalloc" => "static_cast<hipError_t (*)(void **, size_t, unsigned)>(hipHostMalloc)",
                name => name,
            };
            source += &format!("Takes{sizes} check{index} = decltype(parameters({function})){{}};\n");
        }
        let arguments = ["-fsyntax-only", "-std=c++17", "-D__HIP_PLATFORM_AMD__", "-I", folder, "-xc++", "-"];
        let compiler = Command::new("c++").args(arguments).stdin(Stdio::piped()).spawn();
        let mut compiler = compiler.expect("a C++ compiler is installed");
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
