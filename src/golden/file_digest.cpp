#include "golden/file_digest.hpp"

#include "io/safetensors.hpp"
#include "io/text_file.hpp"
#include "train/digest.hpp"

namespace goldshard {
namespace {

// jq and JavaScript write 1.0 as 1.
void make_whole_numbers_integers(Json& json) {
  if (const auto whole = as_integer(json)) json = *whole;
  if (!json.is_structured()) return;
  for (Json& member : json) make_whole_numbers_integers(member);
}

}  // namespace

std::string json_digest(Json json) {
  make_whole_numbers_integers(json);
  return digest_of("json", json.dump());
}

std::string file_digest(const std::filesystem::path& path) {
  if (path.extension() == ".json")
    return json_digest(parse_json(with_tagged_floats(read_text(InputFile(path))), path.string()));
  const SafetensorsReader file(path);
  Digest digest;
  for (const std::string& name : file.names()) digest.add(name, file.read(name));
  return digest.hex();
}

}  // namespace goldshard
