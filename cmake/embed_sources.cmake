# Writes OUTPUT, which defines embedded_sources() with the text of every .cuh file under ROOT.
file(GLOB_RECURSE paths RELATIVE "${ROOT}" "${ROOT}/*.cuh")
set(entries "")
foreach(path IN LISTS paths)
  file(READ "${ROOT}/${path}" text)
  string(APPEND entries "    {\"${path}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"runtime/embedded_sources.hpp\"

std::span<const warploom::EmbeddedSource> warploom::embedded_sources() {
  static constexpr EmbeddedSource kSources[] = {
${entries}  };
  return kSources;
}
")
