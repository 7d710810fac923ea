require "json"

package = JSON.parse(File.read(File.join(__dir__, "package.json")))

Pod::Spec.new do |pod|
  pod.name = package["name"]
  pod.version = package["version"]
  pod.summary = package["description"]
  pod.license = package["license"]
  pod.authors = "The Tramline authors"
  pod.homepage = "https://www.npmjs.com/package/#{package["name"]}"
  pod.source = { path: "." }
  pod.platforms = { ios: min_ios_version_supported }

  pod.source_files = "cpp/*.{h,cpp}", "ios/*.mm", "prebuilt/include/*.h"
  pod.private_header_files = "cpp/*.h", "prebuilt/include/*.h"
  pod.vendored_frameworks = "prebuilt/Tramline.xcframework"
  pod.frameworks = "Accelerate", "Foundation", "Metal", "MetalKit"

  install_modules_dependencies(pod)
end
