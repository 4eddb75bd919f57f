#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

static std::map<std::string, std::vector<int>> table{{"a", {1, 2}}, {"b", {3}}};

int main() {
    try {
        table["c"].push_back(4);
        std::cout << table.at("c").at(0) << table.at("missing").size();
    } catch (const std::out_of_range &) {
        std::cout << " caught\n";
    }
}
