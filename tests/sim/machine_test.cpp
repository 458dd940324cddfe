#include <gmock/gmock.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "plan/machine.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

using nlohmann::json;
using testing::HasSubstr;

json machine_file(const std::string& name) {
  return json::parse(std::ifstream(MACHINES "/" + name + ".json"));
}

/// The path of each figure, such as "/sms" or "/links/gpus".
std::vector<json::json_pointer> figures_of(const json& file) {
  std::vector<json::json_pointer> paths;
  const json flat = file.flatten();
  for (const auto& [path, value] : flat.items()) {
    if (value.is_number() && path != "/format_version") paths.emplace_back(path);
  }
  return paths;
}

std::string dotted(const json::json_pointer& path) {
  const json::json_pointer section = path.parent_pointer();
  return (section.empty() ? "" : section.back() + ".") + path.back();
}

std::string refusal_of(const json& file) {
  try {
    parse_machine(file.dump());
  } catch (const InvalidArgument& error) {
    return error.what();
  }
  return "accepted";
}

TEST(MachineFiles, EveryFigureOfANodeHasASource) {
  for (const char* name : {"h100-nvswitch", "h200-nvswitch", "b200-nvswitch", "gb200-nvl72"}) {
    const json file = machine_file(name);
    EXPECT_EQ(find_shipped_machine(name).value().links.value().gpus, file["links"]["gpus"]);
    EXPECT_EQ(figures_of(file).size(), file["sources"].size()) << name;
    for (const auto& path : figures_of(file)) {
      EXPECT_NE(file["sources"].value(dotted(path), ""), "") << name << " " << path;
    }
  }
}

TEST(MachineFiles, ANodeHasTheFiguresThatThePlannerUsesForItsGpu) {
  for (const std::string card : {"h100", "h200"}) {
    const Machine alone = find_shipped_machine(card).value();
    Machine node = find_shipped_machine(card + "-nvswitch").value();
    node.name = alone.name;
    node.links.reset();
    EXPECT_TRUE(node == alone) << card;
  }
}

TEST(MachineFiles, LinksAreOptional) {
  EXPECT_FALSE(parse_machine(machine_file("h100").dump()).links.has_value());
}

TEST(MachineFiles, AFitThatIsLeftOutIsThatOfTheH100) {
  json file = machine_file("h200");
  file.erase("cublaslt");
  file.erase("decode");
  file["fp8"] = {{"width_us", 0}};
  Machine expected = find_shipped_machine("h100").value();
  expected.name = "H200";
  expected.dram_gb_per_s = file["dram_gb_per_s"];
  expected.main_loops[static_cast<int>(MainLoop::kFp8)].width_us = 0;
  EXPECT_TRUE(parse_machine(file.dump()) == expected);
}

TEST(MachineFiles, EveryFigureIsCheckedAndWrittenBack) {
  const json h100 = machine_file("h100");
  for (const auto& path : figures_of(h100)) {
    json file = h100;
    file[path] = 7;
    const json again = json::parse(machine_text(parse_machine(file.dump()), {}, "a guess"));
    EXPECT_EQ(again[path], 7) << path;
    EXPECT_EQ(again["sources"][dotted(path)], "a guess") << path;
    for (const json& wrong : {json(-1), json(1e300), json("fast"), json(), json::array({1})}) {
      file[path] = wrong;
      EXPECT_THAT(refusal_of(file), HasSubstr("'s " + dotted(path) + " is "));
    }
  }
}

TEST(MachineFiles, AWrongOrMissingFieldIsNamed) {
  const json good = machine_file("h100-nvswitch");
  for (const auto& path : figures_of(good)) {
    json file = good;
    for (const json& wrong :
         {json(0), json(-1), json(1e-300), json(1e300), json("fast"), json(), json::array({1})}) {
      file[path] = wrong;
      EXPECT_THAT(refusal_of(file), HasSubstr("'s " + dotted(path) + " is "));
    }
    file[path.parent_pointer()].erase(path.back());
    EXPECT_THAT(refusal_of(file), HasSubstr("'s " + dotted(path) + " is missing"));
  }
  json file = good;
  file["links"] = 369;
  EXPECT_THAT(refusal_of(file), HasSubstr("links is 369, but must be an object"));
}

}  // namespace
}  // namespace tilepipe
